"""An audit stored in S3:  python s3.py s3://bucket/audit.zarr

The driver and every worker find their credentials as any AWS client does: in a role, or in
AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Set AWS_ENDPOINT_URL for a server other than AWS.
"""

import sys

from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge

import dask_stability as dst

if __name__ == "__main__":
    audit = dst.bootstrap_predictions(Ridge(), *load_diabetes(return_X_y=True), store=sys.argv[1])
    print(dst.summarize(audit).compute())
