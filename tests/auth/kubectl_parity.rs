//! kubectl and an operator, side by side on the same kubeconfig and environment.

use std::{fs, path::Path, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use operator_core::json::patch;
use operator_tests::*;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, SigningKey,
};
use x509_cert::der::{Decode, Encode, asn1::BitString};

use crate::fixture;

const PASSWORD: &str = "hunter2marker";

fn params(name: &str, change: impl FnOnce(&mut CertificateParams)) -> CertificateParams {
    let mut params = CertificateParams::new([name.to_owned()]).unwrap();
    params.distinguished_name.push(DnType::CommonName, name);
    change(&mut params);
    params
}

fn as_ca(params: &mut CertificateParams) {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
}

fn expired(params: &mut CertificateParams) {
    params.not_after = rcgen::date_time_ymd(2020, 1, 1);
}

/// Writes the certificates into `folder`, and returns the server's flags and an HTTPS proxy's
/// settings.
fn make_certificates(folder: &Path) -> (Vec<String>, tokio_rustls::TlsAcceptor) {
    let write = |name: &str, text: String| fs::write(folder.join(name), text).unwrap();
    let key = KeyPair::generate().unwrap();
    write("key", key.serialize_pem());
    write("other-key", KeyPair::generate().unwrap().serialize_pem());
    let root = |name: &str, change: fn(&mut CertificateParams)| {
        let root = CertifiedIssuer::self_signed(params(name, change), KeyPair::generate().unwrap())
            .unwrap();
        write(name, root.pem());
        root
    };
    let (ca, old_ca, no_ca) = (
        root("ca", as_ca),
        root("old-ca", |it| _ = (as_ca(it), expired(it))),
        root("no-ca", |it| it.is_ca = IsCa::ExplicitNoCa),
    );
    let (cannot_sign, for_clients) = (
        root("cannot-sign", |it| {
            _ = (as_ca(it), it.key_usages.push(rcgen::KeyUsagePurpose::DigitalSignature))
        }),
        root("for-clients", |it| {
            _ = (as_ca(it), it.extended_key_usages.push(ExtendedKeyUsagePurpose::ClientAuth))
        }),
    );
    let signed = |name: &str, by, change: fn(&mut CertificateParams)| {
        params(name, change).signed_by(&key, by).unwrap()
    };
    let own = |name: &str, change: fn(&mut CertificateParams)| {
        params(name, |it| _ = (as_ca(it), change(it))).self_signed(&key).unwrap()
    };
    let mut flags = vec![format!("--client-ca-file={}", folder.join("ca").display())];
    for (name, certificate) in [
        ("self.test", own("self.test", |_| ())),
        ("self-expired.test", own("self-expired.test", expired)),
        ("self-misnamed.test", own("another.test", |_| ())),
        (
            "self-client.test",
            own("self-client.test", |it| {
                it.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth]
            }),
        ),
        ("signed.test", signed("signed.test", &ca, |_| ())),
        ("expired.test", signed("expired.test", &ca, expired)),
        ("old-ca.test", signed("old-ca.test", &old_ca, |_| ())),
        ("no-ca.test", signed("no-ca.test", &no_ca, |_| ())),
        ("cannot-sign.test", signed("cannot-sign.test", &cannot_sign, |_| ())),
        ("for-clients.test", signed("for-clients.test", &for_clients, |_| ())),
    ] {
        write(name, certificate.pem());
        flags.push(format!(
            "--tls-sni-cert-key={},{}:{name}",
            folder.join(name).display(),
            folder.join("key").display()
        ));
    }
    let client = signed("carol", &ca, |_| ());
    write("client", client.pem());
    write("expired-client", signed("carol", &ca, expired).pem());

    let mut old = x509_cert::Certificate::from_der(client.der()).unwrap();
    (old.tbs_certificate.version, old.tbs_certificate.extensions) = (x509_cert::Version::V1, None);
    old.signature =
        BitString::from_bytes(&ca.key().sign(&old.tbs_certificate.to_der().unwrap()).unwrap())
            .unwrap();
    let encoded = BASE64_STANDARD.encode(old.to_der().unwrap());
    write(
        "version-1",
        format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n"),
    );
    (flags, acceptor(&signed("127.0.0.1", &ca, |_| ()), &key))
}

/// The command with the set-up's environment and no other, perhaps on a terminal.
fn set_up(command: &Command, case: &Value, folder: &Path) -> Command {
    let mut whole = Program::command(command.get_program());
    if case["terminal"] == true {
        whole = Program::command("python3");
        whole.env("HOME", std::env::var_os("HOME").unwrap());
        whole.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])"]).arg(command.get_program());
    }
    whole
        .args(command.get_args())
        .env("KUBECONFIG", folder.join("config"))
        .env("KUBECACHEDIR", folder.join("cache"));
    whole.envs(
        case["env"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, value)| (name, value.as_str().unwrap())),
    );
    whole
}

#[tokio::test]
async fn kubectl_and_an_operator_agree_on_each_set_up() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let (flags, proxy_tls) = make_certificates(folder);
    let plane = flags
        .into_iter()
        .fold(ControlPlane::builder(), |plane, flag| plane.flag(flag))
        .start()
        .await
        .unwrap();
    let (user, port) = (
        plane.user("parity").await.unwrap(),
        plane.url().rsplit(':').next().unwrap().parse().unwrap(),
    );
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let data = |name: &str| BASE64_STANDARD.encode(read(&folder.join(name)));
    fs::write(
        folder.join("bundle"),
        read(&plane.certificate_authority()) + &read(&folder.join("ca")),
    )
    .unwrap();
    fs::write(folder.join("token"), format!("{}\n", user.token())).unwrap();

    let login = Some("me:hunter2marker@");
    let tunnels = [
        Tunnel::start(port, None, None).await,
        Tunnel::start(port, login, None).await,
        Tunnel::start(port, None, Some(proxy_tls.clone())).await,
        Tunnel::start(port, login, Some(proxy_tls)).await,
    ];
    let [open, locked, open_tls, locked_tls] = tunnels.each_ref().map(|tunnel| tunnel.address);
    let (right, wrong) = (format!("me:{PASSWORD}%40"), format!("you:{PASSWORD}"));
    let with_path = free_address();
    let mut kubectl_proxy = plane.kubectl().unwrap();
    kubectl_proxy.args([
        "proxy",
        "--api-prefix=/k8s/c-1/",
        &format!("--port={}", with_path.port()),
    ]);
    let kubectl_proxy = Program::spawn(kubectl_proxy.env("KUBECONFIG", user.kubeconfig()));
    kubectl_proxy.until_logged("Starting to serve").await;

    let served = |name: &str, ca: &str| {
        json!({
            "cluster": {"tls-server-name": name, "certificate-authority": ca},
        })
    };
    let certified = |certificate: &str, key: Option<&str>| {
        json!({
            "as": "carol",
            "user": {"token": null, "client-certificate": certificate, "client-key": key},
        })
    };
    let through = |url: String| json!({"proxied": true, "cluster": {"proxy-url": url}});
    // Linux takes 0.0.0.0 for loopback. Go does not, so the variables apply to it.
    let elsewhere = |is_proxied: bool, env: Value| {
        json!({
            "proxied": is_proxied,
            "env": env,
            "cluster": {
                "server": format!("https://0.0.0.0:{port}"),
                "tls-server-name": "localhost",
            },
        })
    };
    let except = |is_proxied, list: &str| {
        elsewhere(is_proxied, json!({"HTTPS_PROXY": format!("http://{open}"), "NO_PROXY": list}))
    };
    let printed = |version: &str, status: Value| {
        let credential = json!({
            "apiVersion": format!("client.authentication.k8s.io/{version}"),
            "kind": "ExecCredential",
            "status": status,
        });
        format!("printf %s '{credential}'")
    };
    let prints = printed("v1", json!({"token": user.token()}));
    let plugin = |script: &str, changes: Value| {
        let mut exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "interactiveMode": "Never",
            "command": "sh",
            "args": ["-c", script],
        });
        patch::merge(&mut exec, &changes);
        json!({"user": {"token": null, "exec": exec}})
    };
    let with = |mut case: Value, more: Value| {
        for (key, value) in more.as_object().unwrap() {
            case[key] = patch::compose(&case[key], value).unwrap_or_else(|| value.clone());
        }
        case
    };
    let pair = json!({
        "clientCertificateData": read(&folder.join("version-1")),
        "clientKeyData": read(&folder.join("key")),
    });
    let asks = plugin(
        &format!(
            "test -t 0 && echo \"$KUBERNETES_EXEC_INFO\" | grep -q '\"interactive\":true' && \
             {prints}"
        ),
        json!({"interactiveMode": "Always"}),
    );

    let good = [
        ("a token", json!({})),
        ("a token file", json!({"user": {"token": null, "tokenFile": "token"}})),
        (
            "an inline CA",
            json!({
                "cluster": {
                    "certificate-authority": null,
                    "certificate-authority-data": data("bundle"),
                },
            }),
        ),
        (
            "no verification",
            json!({"cluster": {"certificate-authority": null, "insecure-skip-tls-verify": true}}),
        ),
        ("a server with a slash", json!({"cluster": {"server": format!("{}/", plane.url())}})),
        (
            "a server with a path",
            json!({"cluster": {"server": format!("http://{with_path}/k8s/c-1")}}),
        ),
        ("tls-server-name", served("signed.test", "ca")),
        ("a self-signed server as its own CA", served("self.test", "self.test")),
        ("a signed server as its own CA", served("signed.test", "signed.test")),
        ("a client certificate", certified("client", Some("key"))),
        ("an X.509 v1 client certificate", certified("version-1", Some("key"))),
        (
            "impersonation",
            json!({
                "as": "dave",
                "user": {
                    "as": "dave",
                    "as-uid": "7",
                    "as-groups": ["a", "b"],
                    "as-user-extra": {"x.io/k": ["v"]},
                },
            }),
        ),
        ("an HTTP proxy", through(format!("http://{open}"))),
        ("an HTTP proxy with a password", through(format!("http://{right}@{locked}"))),
        ("an HTTPS proxy", through(format!("https://{open_tls}"))),
        ("an HTTPS proxy with a password", through(format!("https://{right}@{locked_tls}"))),
        ("a SOCKS5 proxy", through(format!("socks5://{open}"))),
        ("a SOCKS5 proxy with a password", through(format!("socks5://{right}@{locked}"))),
        (
            "NO_PROXY beside proxy-url",
            with(through(format!("http://{open}")), json!({"env": {"NO_PROXY": "127.0.0.1"}})),
        ),
        ("HTTPS_PROXY and loopback", json!({"env": {"HTTPS_PROXY": format!("http://{open}")}})),
        ("https_proxy with no scheme", elsewhere(true, json!({"https_proxy": open.to_string()}))),
        (
            "HTTP_PROXY and ALL_PROXY alone",
            elsewhere(
                false,
                json!({"HTTP_PROXY": open.to_string(), "ALL_PROXY": open.to_string()}),
            ),
        ),
        ("NO_PROXY with a last comma", except(true, "127.0.0.1,localhost,")),
        ("NO_PROXY with a network", except(false, "x.io, 0.0.0.0/8")),
        ("NO_PROXY with the port", except(false, &format!("0.0.0.0:{port}"))),
        ("NO_PROXY with another port", except(true, "0.0.0.0:1")),
        ("NO_PROXY with a star", except(false, "*")),
        ("a plugin", plugin(&prints, json!({}))),
        (
            "a v1beta1 plugin",
            plugin(
                &printed("v1beta1", json!({"token": user.token()})),
                json!({
                    "apiVersion": "client.authentication.k8s.io/v1beta1",
                    "interactiveMode": null,
                }),
            ),
        ),
        (
            "a plugin with a certificate",
            with(plugin(&printed("v1", pair), json!({})), json!({"as": "carol"})),
        ),
        (
            "a plugin that leaves a helper",
            plugin(&format!("sleep 25 >/dev/null & {prints}"), json!({})),
        ),
        ("a plugin that needs the terminal", with(asks.clone(), json!({"terminal": true}))),
        (
            "a token beside a plugin",
            with(plugin("exit 1", json!({})), json!({"user": {"token": user.token()}})),
        ),
    ];
    // With what the operator must name.
    let bad = [
        ("Unauthorized", json!({"user": {"token": PASSWORD}})),
        ("UnknownIssuer", json!({"cluster": {"certificate-authority": "ca"}})),
        ("not valid for name", json!({"cluster": {"tls-server-name": "unknown.test"}})),
        ("xpired", served("expired.test", "ca")),
        ("xpired", served("self-expired.test", "self-expired.test")),
        ("not valid for name", served("self-misnamed.test", "self-misnamed.test")),
        ("Purpose", served("self-client.test", "self-client.test")),
        ("invalid peer certificate", served("self.test", "self-expired.test")),
        ("UnknownIssuer", served("old-ca.test", "old-ca")),
        ("UnknownIssuer", served("no-ca.test", "no-ca")),
        ("UnknownIssuer", served("cannot-sign.test", "cannot-sign")),
        ("UnknownIssuer", served("for-clients.test", "for-clients")),
        (
            "certificate-authority-data are both",
            json!({"cluster": {"certificate-authority-data": data("bundle")}}),
        ),
        ("insecure-skip-tls-verify", json!({"cluster": {"insecure-skip-tls-verify": true}})),
        ("Unauthorized", certified("expired-client", Some("key"))),
        ("not the key of", certified("client", Some("other-key"))),
        ("no client-key", certified("client", None)),
        (
            "client-certificate-data are both",
            with(
                certified("client", Some("key")),
                json!({"user": {"client-certificate-data": data("client")}}),
            ),
        ),
        ("username", json!({"user": {"username": "me", "password": PASSWORD}})),
        ("need `as`", json!({"user": {"as-groups": ["a"]}})),
        ("through the proxy", through(format!("http://{wrong}@{locked}"))),
        ("through the proxy", through(format!("socks5://{wrong}@{locked}"))),
        ("proxy-url must be", through(format!("ftp://{right}@{locked}"))),
        ("exit status: 1", plugin("exit 1", json!({}))),
        (
            "exec.apiVersion",
            plugin(&prints, json!({"apiVersion": "client.authentication.k8s.io/v1alpha1"})),
        ),
        (
            "apiVersion of its output",
            plugin(&printed("v1beta1", json!({"token": user.token()})), json!({})),
        ),
        ("exec.env", plugin(&prints, json!({"env": [{"value": PASSWORD}]}))),
        ("no terminal", asks),
    ];
    // docs/credentials.md has the reason.
    let laxer = [
        ("a server with no scheme", json!({"cluster": {"server": format!("127.0.0.1:{port}")}})),
        ("a plugin with no interactiveMode", plugin(&prints, json!({"interactiveMode": null}))),
        (
            "a plugin's output with no apiVersion",
            plugin(
                &format!("printf %s '{}'", json!({"status": {"token": user.token()}})),
                json!({}),
            ),
        ),
    ];

    let mut kubectl = plane.kubectl().unwrap();
    kubectl.args(["auth", "whoami", "--output=json"]);
    let mut operator = fixture("plain");
    operator.args(["doctor", "--output=json"]);
    let run = async |command: &Command, case: &Value| {
        let opened = || tunnels.iter().map(Tunnel::opened).sum::<usize>();
        let (before, mut program) = (opened(), Program::spawn(&mut set_up(command, case, folder)));
        program.exited().await.unwrap();
        let said = program.log();
        let who = case["as"].as_str().map_or(user.name(), str::to_owned);
        let is_in = [format!("\"username\": \"{who}\""), format!("\"{who}, from")]
            .iter()
            .any(|text| said.contains(text));
        (is_in && (opened() > before) == (case["proxied"] == true), said)
    };
    let mut faults = Vec::new();
    let cases = good
        .iter()
        .map(|case| (case, (true, true)))
        .chain(bad.iter().map(|case| (case, (false, false))));
    for ((name, case), wanted) in cases.chain(laxer.iter().map(|case| (case, (false, true)))) {
        let mut config = plane.kubeconfig_with(json!({"token": user.token()}));
        config["clusters"][0]["cluster"]["certificate-authority"] = "bundle".into();
        for part in ["cluster", "user"].into_iter().filter(|part| case[part].is_object()) {
            patch::merge(&mut config[format!("{part}s")][0][part], &case[part]);
        }
        fs::write(folder.join("config"), config.to_string()).unwrap();
        let ((theirs, they_said), (ours, we_said)) =
            (run(&kubectl, case).await, run(&operator, case).await);
        let names_it = ours || (we_said.contains(name) && we_said.contains("\"failed\""));
        if (theirs, ours) != wanted
            || !names_it
            || we_said.contains(PASSWORD)
            || we_said.contains(user.token())
        {
            faults.push(format!(
                "{name}: kubectl {theirs}, the operator {ours}\n{they_said:.400}\n{we_said:.500}"
            ));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
}
