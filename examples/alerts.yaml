# Prometheus's alert rules for the plugin. List this file under `rule_files`.
groups:
  - name: moe-autotune
    rules:
      - alert: MoePluginSilent
        # Give the job under which you scrape the servers that have the plugin.
        expr: up{job="moe-server"} == 1 unless on (job, instance) moe_autotune_layer_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The plugin is off, or cannot work in this engine. `moe-autotune doctor` says why.
      - alert: MoePinRefused
        expr: moe_autotune_layer_info{reason="pin refused"}
        labels: {severity: warning}
        annotations:
          summary: The server runs on stock, as its pin names no table of [{{ $labels.layer }}].
      - alert: MoeNotTuned
        expr: moe_autotune_layer_info{reason=~"failed|no decision|winners not installed"}
        labels: {severity: warning}
        annotations:
          summary: "The server lacks winners ({{ $labels.reason }}). Its log says why."
      - alert: MoeSetAside
        expr: moe_autotune_set_aside > 0
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} was set aside after a crash. `moe-autotune show` lists it.
      - alert: MoeRanksDiffer
        expr: moe_autotune_ranks_differing > 0
        labels: {severity: warning}
        annotations:
          summary: Some ranks serve other configs, and each step waits for the slowest. Restart.
      - alert: MoeSavesFail
        expr: increase(moe_autotune_failed_saves_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The server cannot save to its cache.
