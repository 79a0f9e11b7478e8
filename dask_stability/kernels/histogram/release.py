"""Where releases of scikit-learn differ. A later change would fail the check on a run's data."""

import re

import sklearn

IS_BEFORE_1_10 = tuple(map(int, re.findall(r"\d+", sklearn.__version__)[:2])) < (1, 10)
