# For `dagster dev -w workspace.yaml`. Serves the folders in CAPFLOW_DATASETS, or else the sample.
load_from:
  - python_module:
      module_name: capflow.orchestration.location
      location_name: capflow
      working_directory: .
