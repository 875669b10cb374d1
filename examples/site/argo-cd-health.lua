-- For `resource.customizations.health.nrl.dev_RLRun` in the ConfigMap argocd-cm.
local status = obj.status or {}
if status.observedGeneration ~= obj.metadata.generation then
  return {status = "Progressing", message = "Waiting for nrl's operator"}
end
local holds = {}
for _, condition in ipairs(status.conditions or {}) do
  holds[condition.type] = condition.status == "True"
end
local health = holds.Stalled and "Degraded" or holds.Suspended and "Suspended" or holds.Ready and "Healthy"
return {status = health or "Progressing", message = status.message}
