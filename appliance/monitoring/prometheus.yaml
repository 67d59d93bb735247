# Put in your own addresses. Give each cluster's appliances a job of their own: the alerts and the dashboard go by it.
global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yaml]
scrape_configs:
  # By address and not by DNS, which leaves out the very appliance that is in trouble.
  - job_name: weft
    static_configs:
      - targets: ["192.0.2.1:7490", "198.51.100.1:7490", "203.0.113.1:7490"]
  - job_name: weft-hosts
    static_configs:
      - targets: ["192.0.2.1:7491", "198.51.100.1:7491", "203.0.113.1:7491"]
