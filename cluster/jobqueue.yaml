# Point DASK_CONFIG at this file. Add your queue, account and network interface.
jobqueue:
  slurm: &site
    cores: 1  # one thread, as an estimator's fit may hold the GIL
    processes: 1  # Dask replaces a job only if it holds a single worker
    memory: 2GB
    walltime: "01:00:00"
    death-timeout: 120  # a worker whose driver has gone gives its node back
    # interface: ib0
    shared-temp-directory: .  # the run's TLS key is kept here briefly, readable by you alone
    # A worker finds that key only from the driver's folder. Add your own lines after this one.
    job-script-prologue: ['cd "$SLURM_SUBMIT_DIR"']
    # Workers retire before Slurm would kill them. adapt() replaces each one after
    # distributed.deploy.lost-worker-timeout, so leave that at its 15 s.
    # Their own HTTP ports, which have no password, stay on loopback.
    worker-extra-args:
      [--lifetime, 50m, --lifetime-stagger, 4m, --no-dashboard, --dashboard-address, "127.0.0.1:0"]
    scheduler-options:
      dashboard_address: "127.0.0.1:0"  # reach it through an SSH tunnel
  pbs:
    <<: *site
    job-script-prologue: ['cd "$PBS_O_WORKDIR"']
    job-extra-directives: [-V]  # pass on the driver's environment, as Slurm and LSF do
  lsf:
    <<: *site
    job-script-prologue: ['cd "$LS_SUBCWD"']
    walltime: "01:00"
