# For the Dask operator. It needs the secrets "dask-tls" and "s3", which ../README.md describes.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: stability
spec:
  scheduler:
    spec:
      volumes: &volumes
        - {name: tls, secret: {secretName: dask-tls}}
      containers:
        - name: scheduler
          image: dask-stability  # your registry's copy of ./Dockerfile
          args: [dask, scheduler, --protocol, tls, --no-dashboard, --dashboard-address, ":8787",
                 --tls-ca-file, /tls/tls.crt, --tls-cert, /tls/tls.crt, --tls-key, /tls/tls.key]
          # The operator removes no worker until port 8787 answers. That port has no password,
          # so it serves only /health.
          env:
            - {name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES, value: "['distributed.http.health']"}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          volumeMounts: &mounts
            - {name: tls, mountPath: /tls, readOnly: true}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: stability
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
  worker:
    replicas: 8
    spec:
      volumes: *volumes
      containers:
        - name: worker
          image: dask-stability
          args: [dask, worker, "tls://stability-scheduler:8786", --name, $(DASK_WORKER_NAME),
                 --nthreads, "1", --no-dashboard, --dashboard-address, "127.0.0.1:0",
                 --tls-ca-file, /tls/tls.crt, --tls-cert, /tls/tls.crt, --tls-key, /tls/tls.key]
          envFrom:
            - secretRef: {name: s3}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts: *mounts
