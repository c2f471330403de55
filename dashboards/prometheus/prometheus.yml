global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  # The rules look for this job name.
  - job_name: trainwarden
    authorization:
      credentials_file: /run/secrets/trainwarden_token
    static_configs:
      - targets: ["trainwarden:8765"]
