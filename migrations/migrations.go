// Package migrations holds the database schema. To read it as a whole, see the generated schema.sql.
//
// All pending migrations run in one transaction. One that the previous release cannot run beside must raise
// schema_compatibility.oldest_reader to its own number.
package migrations

import "embed"

//go:generate go run ../scripts/dumpschema schema.sql

// Files are the migrations, in golang-migrate's naming.
//
//go:embed *.up.sql
var Files embed.FS
