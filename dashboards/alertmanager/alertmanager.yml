# Nothing is sent until you give the two receivers an address.
route:
  receiver: chat
  # One notification for a run, however many findings it has.
  group_by: [run, run_id, project, user]
  group_wait: 15s
  group_interval: 2m
  repeat_interval: 12h
  routes:
    # To give a team its own receiver, put a route with a matcher such as project="speech" first.
    - matchers: ['severity="critical"']
      receiver: pager

receivers:
  - name: pager
    # pagerduty_configs:
    #   - routing_key: YOUR_KEY
  - name: chat
    # slack_configs:
    #   - api_url: https://hooks.slack.com/services/YOUR/WEBHOOK
    #     channel: "#training"
    #     title: "{{ .Status | toUpper }}: trainwarden"
    #     # Escaped, or a run named <!channel> would page the room.
    #     text: |
    #       {{ range .Alerts }}{{ .Annotations.description | reReplaceAll "<" "&lt;" }} {{ .Annotations.run_url }}
    #       {{ end }}
