# prometheus --config.file examples/prometheus.yml, beside `hf-watch serve logs`
global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [prometheus-alerts.yml]
scrape_configs:
  - job_name: training
    static_configs:
      - targets: ["127.0.0.1:9477"]
