scrape_configs:
  - job_name: skillcell
    scrape_interval: 15s
    static_configs:
      - targets: ["127.0.0.1:9464"]
