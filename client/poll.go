package client

import (
	"context"
	"errors"
	"net/http"

	"caserver/openapi"
)

// PollAssignment is GetAssignment for a caller that has the version with an ETag. It returns nil while that is current.
func (c *Client) PollAssignment(ctx context.Context, cluster, node, etag string) (*openapi.Assignment, string, error) {
	path := expand("/v1/clusters/{cluster}/nodes/{node}/assignment", cluster, node)
	assignment, err := decode[openapi.Assignment](c.do(ctx, request{method: http.MethodGet, path: path, etag: &etag}))
	if p, ok := errors.AsType[*openapi.Problem](err); ok && p.Status == http.StatusNotModified {
		return nil, etag, nil
	}
	return assignment, etag, err
}
