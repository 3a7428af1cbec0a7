//go:build e2e

package console

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"caserver/internal/pki"
	"caserver/openapi"
	"caserver/test/e2e/harness"
)

// A browser is one tab of Chromium, driven by the keyboard alone.
type browser struct {
	t   *testing.T
	ctx context.Context
}

// openBrowser accepts the key of the service's HTTPS certificate, and no other untrusted one.
func openBrowser(t *testing.T, s *harness.Server) *browser {
	roots, err := pki.ParsePool(harness.ReadFile(t, s.TrustFile))
	harness.Check(t, err)
	connection, err := tls.Dial("tcp", strings.TrimPrefix(s.URL, "https://"), &tls.Config{RootCAs: roots})
	harness.Check(t, err)
	defer connection.Close()
	key := sha256.Sum256(connection.ConnectionState().PeerCertificates[0].RawSubjectPublicKeyInfo)

	ctx, cancel := context.WithTimeout(context.Background(), 3*time.Minute)
	t.Cleanup(cancel)
	// Chromium's sandbox does not start as root, as in a container.
	ctx, closeBrowser := chromedp.NewContext(ctx, chromedp.WithAllocatorOptions(
		chromedp.ExecPath(harness.Program(t, "chromium")), chromedp.NoSandbox, chromedp.DisableGPU, chromedp.WindowSize(1280, 800),
		chromedp.Flag("ignore-certificate-errors-spki-list", base64.StdEncoding.EncodeToString(key[:])),
	))
	t.Cleanup(closeBrowser)
	// Without a window system no page has the focus, so none would take keys as it does for a person.
	_, err = chromedp.Call(ctx, emulation.SetFocusEmulationEnabled, emulation.SetFocusEmulationEnabledParams{Enabled: true})
	harness.Check(t, err)
	return &browser{t, ctx}
}

func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	harness.Check(b.t, chromedp.Do(b.ctx, steps...))
}

func (b *browser) evaluate(expression string) string {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	harness.Check(b.t, err)
	return value
}

// enter presses Enter, and waits for the page that follows.
func (b *browser) enter() {
	b.t.Helper()
	_, err := chromedp.RunResponse(b.ctx, chromedp.KeyEvent(kb.Enter))
	harness.Check(b.t, err)
}

// tabTo presses Tab until what has the focus holds the text.
func (b *browser) tabTo(text string) {
	b.t.Helper()
	for range 60 {
		if b.do(chromedp.KeyEvent(kb.Tab)); strings.Contains(b.evaluate("document.activeElement === document.body || document.activeElement.textContent"), text) {
			return
		}
	}
	b.t.Fatalf("Tab does not reach %q on %s", text, b.evaluate("location"))
}

// sees waits until the part of the page that the selector names shows the text.
func (b *browser) sees(selector, text string) {
	b.t.Helper()
	harness.Eventually(b.t, selector+" to show "+text, func() error {
		shown, err := chromedp.Run(b.ctx, chromedp.Evaluate[string](fmt.Sprintf("document.querySelector(%q)?.innerText ?? ''", selector)))
		if err == nil && !strings.Contains(shown, text) {
			err = fmt.Errorf("it shows %q", shown)
		}
		return err
	})
}

func TestViewerFindsAnExpiringCertificateAndWatchesARotation(t *testing.T) {
	s, ctx := harness.StartServer(t), t.Context()
	s.AddCluster(harness.EtcdOnly("etcd1"), harness.EtcdOnly("etcd2"))
	s.Sign("prod", "node", openapi.SignRequest{Node: "etcd1"})
	brief := s.Sign("prod", "node", openapi.SignRequest{Node: "etcd2", TTL: "3d"})
	_, err := s.Client.StartRotation(ctx, "prod", "etcd", openapi.RotationSpec{})
	harness.Check(t, err)
	viewer := s.CreateToken(openapi.TokenSpec{Role: openapi.RoleViewer, Cluster: "prod"})

	b := openBrowser(t, s)
	messages := chromedp.Console(b.ctx)
	b.do(chromedp.Navigate(s.URL))
	b.sees("label:focus-within", "Token")
	b.do(chromedp.KeyEvent(viewer.Token))
	b.enter()
	b.sees("h1", "prod is healthy")
	if seen := b.evaluate("location + document.cookie"); seen != s.URL+"/ui" {
		t.Errorf("the address and the cookies that a script can read are %q", seen)
	}

	t.Log("the timeline's first bar leads to the certificate that expires first")
	b.tabTo("1 certificate on")
	first := b.evaluate("document.activeElement.textContent")
	b.sees("[data-readout]", first)
	if b.do(chromedp.KeyEvent(kb.ArrowRight)); b.evaluate("document.activeElement.textContent") == first {
		t.Error("the arrow key does not move to the next bar")
	}
	b.do(chromedp.KeyEvent(kb.ArrowLeft))
	b.enter()
	b.tabTo("etcd2")
	b.enter()
	b.sees("#validity", "Expires in 3 days")
	b.sees("main", brief.Serial)

	t.Log("so does a search")
	// KeyEvent would type the slash even though the page takes the key for itself.
	_, err = chromedp.Call(b.ctx, input.DispatchKeyEvent, input.DispatchKeyEventParams{Type: input.DispatchKeyEventTypeKeyDown, Key: "/", Text: "/"})
	harness.Check(t, err)
	b.do(chromedp.KeyEvent("etcd2"))
	b.enter()
	b.sees("#results", "in 3 days")

	t.Log("the rotation moves on the nodes' reports, with no new page and without taking the focus")
	b.do(chromedp.Navigate(s.URL + "/ui"))
	b.tabTo("etcd rotating")
	b.enter()
	b.sees("#rotation", "0 of 2 nodes ready")
	b.tabTo("etcd2")
	b.evaluate("window.loadedOnce = true")
	ca, err := s.Client.GetCA(ctx, "prod", "etcd")
	harness.Check(t, err)
	old, fresh := ca.Generations[0].Fingerprint, ca.Generations[1].Fingerprint
	report := func(node string, trusts ...string) {
		harness.Check(t, s.Client.PostReport(ctx, "prod", node, openapi.Report{Trusts: trusts}))
	}
	report("etcd1", old, fresh)
	b.sees("#rotation", "1 of 2 nodes ready")
	b.sees("#blockers :focus", "etcd2")
	report("etcd2", old, fresh)
	b.sees("[aria-current=step]", "Retired")
	b.sees("#blockers", "Still trusts the old generation")
	report("etcd1", fresh)
	report("etcd2", fresh)
	b.sees("#phase", "Done")
	if b.evaluate("window.loadedOnce") != "true" {
		t.Error("the page was loaded again")
	}

	t.Log("revoking the token takes the open page back to the form")
	if _, err := s.Client.DeleteToken(ctx, viewer.ID, openapi.DeleteTokenParams{}); err != nil {
		t.Fatal(err)
	}
	b.sees("h1", "Sign in")

	t.Log("no page is wider than a phone")
	b.do(chromedp.SendKeys(chromedp.CSS("#token"), s.Token))
	b.enter()
	b.do(chromedp.EmulateViewport(360, 740))
	for _, path := range []string{"", "/expiry", "/certificates", "/certificates/" + brief.Serial, "/clusters/prod", "/clusters/prod/nodes/etcd1", "/clusters/prod/cas/etcd"} {
		if b.do(chromedp.Navigate(s.URL + "/ui" + path)); b.evaluate("document.documentElement.scrollWidth > innerWidth") != "false" {
			t.Errorf("/ui%s scrolls sideways", path)
		}
	}

	// A script's error and a breach of the content security policy both end up in the browser's log.
	const last = "the last message"
	b.evaluate(fmt.Sprintf("console.log(%q)", last))
	for message, err := range messages {
		if harness.Check(t, err); message.Text == last {
			break
		}
		if message.IsException() || slices.Contains([]string{"security", "javascript"}, message.Source) {
			t.Errorf("the browser logged: %s", message)
		}
	}
}
