package: client
output: operations.gen.go
generate:
  client: true
additional-imports:
  - {alias: ., package: caserver/openapi}
compatibility:
  always-prefix-enum-values: true
output-options:
  prefer-skip-optional-pointer: true
  prefer-skip-optional-pointer-with-omitzero: true
  name-normalizer: ToCamelCaseWithInitialisms
  additional-initialisms: [CA, CAs, CRL, CSR, PEM, JWKS, IPs, URIs, CIDRs, SHA256]
  user-templates:
    client.tmpl: operations.tmpl
    client-with-responses.tmpl: responses.tmpl
