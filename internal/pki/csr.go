package pki

import (
	"crypto"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"errors"
	"fmt"
	"net/netip"
	"strings"
)

// The causes of a refused request that callers tell apart.
var (
	ErrPrivateKey  = errors.New("this is a private key, which must never leave its machine. It was not stored or logged. Send a request made with: openssl req -new -key KEY -subj /")
	ErrCertificate = errors.New("this is a certificate, not a request for one. Send a request made with: openssl req -new -key KEY -subj /")
	ErrKey         = errors.New("the CSR's key is not accepted")
	ErrSignature   = errors.New("the CSR's signature does not prove its key")
)

// Object identifiers of RFC 5280.
var (
	OIDCommonName       = asn1.ObjectIdentifier{2, 5, 4, 3}
	OIDOrganization     = asn1.ObjectIdentifier{2, 5, 4, 10}
	OIDUnit             = asn1.ObjectIdentifier{2, 5, 4, 11}
	OIDKeyUsage         = asn1.ObjectIdentifier{2, 5, 29, 15}
	oidSubjectAltName   = asn1.ObjectIdentifier{2, 5, 29, 17}
	OIDBasicConstraints = asn1.ObjectIdentifier{2, 5, 29, 19}
)

// A CSR is a public key, proved by a signature, and what its owner asks the certificate to say.
type CSR struct {
	DER           []byte
	PublicKey     crypto.PublicKey
	KeyHash       KeyHash
	CommonNames   []string
	Organizations []string
	DNSNames      []string
	IPs           []netip.Addr
	URIs          []string
	// OtherNames describes the SANs of types that no profile grants.
	OtherNames []string
	WantsCA    bool
}

// ParseCSR reads the one request in data, and checks its key and signature.
func ParseCSR(data []byte) (*CSR, error) {
	der, err := findRequest(data)
	if err != nil {
		return nil, err
	}
	request, err := x509.ParseCertificateRequest(der)
	if err != nil {
		return nil, explainUnparsed(der)
	}
	if err := CheckKeyStrength(request.PublicKey); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrKey, err)
	}
	if err := checkSignature(request); err != nil {
		return nil, err
	}

	csr := &CSR{DER: der, PublicKey: request.PublicKey, KeyHash: HashKey(request.PublicKey), DNSNames: request.DNSNames}
	for _, attribute := range request.Subject.Names {
		value, isText := attribute.Value.(string)
		switch isName := attribute.Type.Equal(OIDCommonName); {
		case !isName && !attribute.Type.Equal(OIDOrganization):
		case !isText:
			return nil, errors.New("its subject has a CN or O that is not UTF-8 text")
		case isName:
			csr.CommonNames = append(csr.CommonNames, value)
		default:
			csr.Organizations = append(csr.Organizations, value)
		}
	}
	for _, raw := range request.IPAddresses {
		ip, _ := netip.AddrFromSlice(raw)
		csr.IPs = append(csr.IPs, ip.Unmap())
	}
	for _, uri := range request.URIs {
		csr.URIs = append(csr.URIs, uri.String())
	}
	return csr, csr.readExtensions(request.Extensions)
}

func checkSignature(request *x509.CertificateRequest) error {
	switch err := request.CheckSignature(); {
	case errors.Is(err, x509.ErrUnsupportedAlgorithm) || errors.As(err, new(x509.InsecureAlgorithmError)):
		return fmt.Errorf("%w: its algorithm is not supported; make the request again with -sha256 and the default padding", ErrSignature)
	case err != nil:
		return fmt.Errorf("%w: the request was changed after it was made; make it again", ErrSignature)
	}
	return nil
}

func findRequest(data []byte) ([]byte, error) {
	blocks, err := readBlocks(data)
	if err != nil {
		return nil, err
	}
	var requests [][]byte
	for _, b := range blocks {
		if b.isKey() {
			return nil, ErrPrivateKey
		}
		if b.label == "" || strings.HasSuffix(b.label, "CERTIFICATE REQUEST") {
			requests = append(requests, b.der)
		}
	}
	switch {
	case len(requests) == 1:
		return requests[0], nil
	case len(requests) > 1:
		return nil, fmt.Errorf("it holds %d requests; send them one at a time", len(requests))
	case strings.HasSuffix(blocks[0].label, "CERTIFICATE"):
		return nil, ErrCertificate
	}
	return nil, fmt.Errorf("it holds %s, not a certificate request", describe(blocks[0]))
}

// explainUnparsed finds what crypto/x509 stopped at, which its error has no type for.
func explainUnparsed(der []byte) error {
	if parseKey(der) != nil {
		return ErrPrivateKey
	}
	if _, err := x509.ParseCertificate(der); err == nil {
		return ErrCertificate
	}
	// The outline of a request, from RFC 2986, section 4.
	var request struct {
		Info struct {
			Version            int
			Subject, PublicKey asn1.RawValue
		}
		Algorithm pkix.AlgorithmIdentifier
		Signature asn1.BitString
	}
	if rest, err := asn1.Unmarshal(der, &request); err != nil || len(rest) > 0 {
		return errors.New("its DER is damaged or cut short; send a DER file with curl --data-binary, not -d")
	}
	if _, err := x509.ParsePKIXPublicKey(request.Info.PublicKey.FullBytes); err != nil {
		return fmt.Errorf("%w: it is malformed, or its curve is unsupported or given by explicit parameters; make the key with: openssl ecparam -name prime256v1 -genkey -noout", ErrKey)
	}
	return errors.New("its subject, an extension or a subject alternative name is malformed; write names in other scripts as Punycode (xn--…)")
}

// readExtensions finds the requested values that crypto/x509 silently ignores.
func (c *CSR) readExtensions(extensions []pkix.Extension) error {
	for _, extension := range extensions {
		switch {
		case extension.Id.Equal(OIDBasicConstraints):
			var constraints struct {
				IsCA       bool `asn1:"optional"`
				MaxPathLen int  `asn1:"optional,default:-1"`
			}
			if _, err := asn1.Unmarshal(extension.Value, &constraints); err != nil {
				return errors.New("its basicConstraints extension is malformed")
			}
			c.WantsCA = c.WantsCA || constraints.IsCA
		case extension.Id.Equal(oidSubjectAltName):
			var names []asn1.RawValue
			if _, err := asn1.Unmarshal(extension.Value, &names); err != nil {
				return errors.New("its subjectAltName extension is malformed")
			}
			for _, name := range names {
				if description := describeOtherName(name); description != "" {
					c.OtherNames = append(c.OtherNames, description)
				}
			}
		}
	}
	return nil
}

// describeOtherName follows GeneralName in RFC 5280, section 4.2.1.6.
func describeOtherName(name asn1.RawValue) string {
	const email, dns, uri, ip = 1, 2, 6, 7
	if name.Class == asn1.ClassContextSpecific && !name.IsCompound {
		switch name.Tag {
		case dns, uri, ip:
			return ""
		case email:
			return fmt.Sprintf("e-mail address %.80q", name.Bytes)
		}
	}
	kinds := map[int]string{0: "otherName (such as a Windows UPN)", 3: "x400Address", 4: "directoryName", 5: "ediPartyName", 8: "registeredID"}
	if kind, ok := kinds[name.Tag]; ok {
		return "a SAN of type " + kind
	}
	return "a SAN of unknown type"
}

// NewCSR makes a PEM request. An empty template will do wherever the profile knows the names.
func NewCSR(key crypto.Signer, template *x509.CertificateRequest) ([]byte, error) {
	der, err := x509.CreateCertificateRequest(rand.Reader, template, key)
	if err != nil {
		return nil, err
	}
	return Encode("CERTIFICATE REQUEST", der), nil
}
