# For Prometheus: scrapes the DaemonSet's agents, each under its node's name.
scrape_configs:
  - job_name: dropsleuth-kubernetes
    scheme: https
    tls_config:
      ca_file: /etc/prometheus/dropsleuth-cert.pem
      server_name: dropsleuth # the one name in the certificate that all nodes share
    authorization:
      credentials_file: /etc/prometheus/dropsleuth-token
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [dropsleuth]}
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
