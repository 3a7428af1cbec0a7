// Package migrations holds the database schema.
//
// All pending migrations run in one transaction. One that the previous release cannot run beside must raise
// schema_compatibility.oldest_reader to its own number.
package migrations

import "embed"

// Files are the migrations, in golang-migrate's naming.
//
//go:embed *.sql
var Files embed.FS
