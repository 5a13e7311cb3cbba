# `dagster dev` reads this when it is started here without DAGSTER_HOME.
telemetry:
  enabled: false
nux:
  enabled: false
python_logs:
  python_log_level: INFO
