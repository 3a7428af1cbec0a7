package kubeadm

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"

	"sigs.k8s.io/yaml"

	"caserver/internal/pki"
)

// MaxNodeList is the size limit in bytes of a node list: enough for 5,000 nodes, with their images.
const MaxNodeList = 256 << 20

// A ListedNode is a node as Kubernetes knows it.
type ListedNode struct {
	Name         string
	ControlPlane bool
	// Hosts are the names and addresses that the node reports.
	Hosts []string
}

type nodeList struct {
	Kind     string
	Metadata struct{ Continue string }
	Items    []struct {
		Kind     string
		Metadata struct {
			Name   string
			Labels map[string]any
		}
		Status struct{ Addresses []struct{ Address string } }
	}
}

// ParseNodeList reads what kubectl get nodes prints with -o json or -o yaml.
func ParseNodeList(data []byte) ([]ListedNode, error) {
	const remedy = "give the whole output of: kubectl get nodes -o json"
	var list nodeList
	text := bytes.TrimSpace([]byte(pki.Text(data)))
	unmarshal := json.Unmarshal
	if !bytes.HasPrefix(text, []byte("{")) {
		unmarshal = func(data []byte, value any) error { return yaml.Unmarshal(data, value) }
	}
	switch err := unmarshal(text, &list); {
	case err != nil:
		return nil, errors.New("it is cut short, or is not JSON or YAML of a list; " + remedy)
	case list.Kind == "Node":
		return nil, errors.New("it describes one node; " + remedy)
	case len(list.Items) == 0:
		return nil, errors.New("it lists no node; " + remedy)
	case list.Metadata.Continue != "":
		return nil, errors.New("it is one page of a longer list; " + remedy)
	}
	nodes := make([]ListedNode, len(list.Items))
	for i, item := range list.Items {
		// The API leaves the kind out of the items of a NodeList.
		if item.Kind != "Node" && list.Kind != "NodeList" {
			return nil, fmt.Errorf("item %d is of kind %.40q, not a node; %s", i+1, item.Kind, remedy)
		}
		name, err := pki.ParseDNSName(item.Metadata.Name)
		if err != nil {
			return nil, fmt.Errorf("the name of node %d: %w", i+1, err)
		}
		_, current := item.Metadata.Labels["node-role.kubernetes.io/control-plane"]
		_, former := item.Metadata.Labels["node-role.kubernetes.io/master"]
		nodes[i] = ListedNode{Name: name, ControlPlane: current || former}
		for _, address := range item.Status.Addresses {
			nodes[i].Hosts = appendNew(nodes[i].Hosts, normalHost(address.Address))
		}
	}
	return nodes, nil
}
