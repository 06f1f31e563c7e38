self-hosted-runner:
  labels: [sm86, sm90]
