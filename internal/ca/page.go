package ca

// A Page asks for the items after a position in an order, so that new and deleted rows shift nothing.
type Page struct {
	Limit  int
	Cursor string
}

// A List is one page of items. NextCursor is empty on the last.
type List[T any] struct {
	Items      []T
	NextCursor string
}
