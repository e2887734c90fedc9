# Half an hour of a busy, healthy service, in promtool's notation: start + step x minutes.
up: 1+0x30
hitmill_workers: 2+0x30
hitmill_celery_queue_length{queue="large"}: 15+0x30
hitmill_celery_queue_length{queue="small"}: 400+0x30
hitmill_jobs_total{state="succeeded"}: 0+100x30
hitmill_jobs_total{state="failed"}: 0+1x30
hitmill_retries_total: 0+0x20 2+0x10
hitmill_peak_overflow_total: 7+0x30
hitmill_cluster_overflow_total: 7+0x30
hitmill_job_latency_seconds_bucket{le="300"}: 0+90x30
hitmill_job_latency_seconds_bucket{le="1800"}: 0+100x30
hitmill_job_latency_seconds_bucket{le="+Inf"}: 0+100x30
---
# Each alert, with what changes to make it fire.
HitmillDown:
  up: 1+0x25 0+0x5
HitmillNoWorkers:
  hitmill_workers: 2+0x10 0+0x20
HitmillBacklog:
  hitmill_celery_queue_length{queue="large"}: 21+0x30
HitmillSmallBacklog:
  hitmill_celery_queue_length{queue="small"}: 501+0x30
HitmillSlowJobs:
  hitmill_job_latency_seconds_bucket{le="300"}: 0+40x30
HitmillJobsFailing:
  hitmill_jobs_total{state="failed"}: 0+20x30
HitmillJobsRetried:
  hitmill_retries_total: 0+1x30
HitmillPeakOverflow:
  hitmill_peak_overflow_total: 0+0x25 1+0x5
HitmillClusterOverflow:
  hitmill_cluster_overflow_total: 0+0x25 1+0x5
