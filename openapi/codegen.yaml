package: openapi
output: models.gen.go
generate:
  models: true
compatibility:
  always-prefix-enum-values: true
output-options:
  prefer-skip-optional-pointer: true
  prefer-skip-optional-pointer-with-omitzero: true
  name-normalizer: ToCamelCaseWithInitialisms
  additional-initialisms: [CA, CAs, CRL, CSR, PEM, JWKS, IPs, URIs, CIDRs, SHA256]
