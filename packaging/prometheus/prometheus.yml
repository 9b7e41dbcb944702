# Add this to your own configuration. The alerts expect a job name that contains "dropsleuth".
rule_files: [alerts.yml]

scrape_configs:
  - job_name: dropsleuth
    scheme: https
    tls_config:
      ca_file: /etc/prometheus/dropsleuth-ca.pem
    authorization:
      credentials_file: /etc/prometheus/dropsleuth-token
    static_configs:
      - targets: ["web-1:9742", "web-2:9742"]
        labels: {rack: r1} # `fleet` looks for what losing hosts share among labels too
