"""The machinery behind the models: their base classes, field markers, CEL rules, OpenAPI schemas and YAML."""
