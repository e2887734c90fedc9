# The counts are kept in Redis, so every replica of the API reports the same values: take their max, not their sum.
groups:
  - name: hitmill
    rules:
      - alert: HitmillDown
        expr: max by (job) (up{job="hitmill"}) == 0 or absent(up{job="hitmill"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The API or its Redis does not answer, or the token is wrong.

      - alert: HitmillNoWorkers
        expr: max by (job) (hitmill_workers) == 0 and max by (job) (hitmill_celery_queue_length) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting, and no worker is alive.

      - alert: HitmillBacklog
        expr: >-
          max by (job) (hitmill_celery_queue_length{queue="large"}) > 10 * (max by (job) (hitmill_workers) > 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The large queue has more than 10 tasks for each worker. Add workers.

      - alert: HitmillSmallBacklog
        expr: >-
          max by (job) (hitmill_celery_queue_length{queue="small"}) > 250 * (max by (job) (hitmill_workers) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The small queue has more than 250 tasks for each worker. Add workers.

      - alert: HitmillSlowJobs
        expr: >-
          histogram_quantile(0.5, max by (job, le) (rate(hitmill_job_latency_seconds_bucket[15m]))) > 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Half of the jobs take more than five minutes from acceptance to result.

      - alert: HitmillJobsFailing
        expr: >-
          max by (job) (increase(hitmill_jobs_total{state="failed"}[15m])) >= 3
          and max by (job) (increase(hitmill_jobs_total{state="failed"}[15m]))
          > 0.1 * max by (job) (increase(hitmill_jobs_total{state="succeeded"}[15m]))
        labels: {severity: warning}
        annotations:
          summary: More than one job fails for every ten that succeed. Bad input counts too.

      - alert: HitmillJobsRetried
        expr: max by (job) (increase(hitmill_retries_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: Jobs had to start again, so workers, GPUs or the blob store keep failing.

      - alert: HitmillPeakOverflow
        expr: max by (job) (increase(hitmill_peak_overflow_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Results are incomplete, because max_peaks was too small.

      - alert: HitmillClusterOverflow
        expr: max by (job) (increase(hitmill_cluster_overflow_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Results are incomplete, because max_clusters was too small.
