//! Field failure: credentials expire, or silently become anonymous.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Command, time::SystemTime};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::Timestamp;
use operator_tests::*;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::fixture;

/// A folder with a kubeconfig, and a plugin that counts its runs.
pub struct Home(pub TempDir);

impl Home {
    pub fn new(harness: &Harness, user: Value) -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        home.write("config", harness.plane().kubeconfig_with(user));
        home
    }

    pub fn with_plugin(harness: &Harness, script: &str) -> Self {
        // Through sh, since a file that a fork of this process holds open cannot be executed.
        let exec = json!({
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": "sh",
            "args": ["-c", ". \"$FOLDER/plugin\""],
        });
        let home = Self(tempfile::tempdir().unwrap());
        let mut user = json!({"exec": exec});
        user["exec"]["env"] = json!([{"name": "FOLDER", "value": home.0.path()}]);
        home.write("config", harness.plane().kubeconfig_with(user));
        home.write(
            "plugin",
            format!("cd \"$FOLDER\"; echo \"$KUBERNETES_EXEC_INFO\" >> runs; {script}"),
        );
        home
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl ToString) {
        fs::write(self.path("new"), content.to_string()).unwrap();
        fs::set_permissions(self.path("new"), fs::Permissions::from_mode(0o700)).unwrap();
        fs::rename(self.path("new"), self.path(name)).unwrap();
    }

    fn hand_out(&self, status: Value) {
        self.write("credential", exec_credential(status));
    }

    fn runs(&self) -> usize {
        fs::read_to_string(self.path("runs")).unwrap().matches("\"interactive\":false").count()
    }

    pub fn command(&self, harness: &Harness, modules: &str) -> Command {
        let mut command = fixture(modules);
        command.env("KUBECONFIG", self.path("config")).args(["-n", harness.namespace()]);
        command
    }
}

fn exec_credential(status: Value) -> Value {
    json!({
        "apiVersion": "client.authentication.k8s.io/v1",
        "kind": "ExecCredential",
        "status": status,
    })
}

async fn handles_an_object(harness: &Harness, name: &str) {
    harness.create(name, json!({})).await;
    harness.until_recorded(name, "copy/create").await;
}

async fn until_refused(harness: &Harness, user: Value) {
    let client = Client::try_from(
        serde_json::from_value::<kube::config::Kubeconfig>(harness.plane().kubeconfig_with(user))
            .unwrap(),
    )
    .unwrap();
    until("the credentials to be refused", async || client.list_api_groups().await.err())
        .await
        .unwrap();
}

async fn survives_with_one_more_run(
    harness: &Harness,
    first: Value,
    lapse: impl Future<Output = ()>,
) {
    // The plugin itself moves on to the next token, since the first may expire during a slow start.
    let home = Home::with_plugin(harness, "cat credential; cp next credential");
    home.hand_out(first);
    home.write("next", exec_credential(json!({"token": harness.user().token()})));
    let program = Program::start(&mut home.command(harness, "busy")).await;
    harness.create("w", json!({})).await;
    program.until_logged("a round is done").await;
    lapse.await;
    until("the second run", async || (home.runs() > 1).then_some(())).await.unwrap();
    harness.set_labels("w", json!({"stop": ""})).await;
    harness.widgets().until("w", |widget| widget["status"]["done"] == true).await.unwrap();
    assert_eq!((home.runs(), program.complaints()), (2, vec![]));
}

#[tokio::test]
async fn a_token_that_expires_is_renewed_once_for_200_requests() {
    let harness = harness!();
    let token = harness.user().revocable_token("first").await.unwrap();
    let expiry = Timestamp::try_from(SystemTime::now() + Duration::from_secs(5)).unwrap();
    let first = json!({"token": token, "expirationTimestamp": expiry.to_string()});
    survives_with_one_more_run(&harness, first, async {}).await;
}

#[tokio::test]
async fn a_token_that_is_revoked_is_renewed_once_for_200_requests() {
    let harness = harness!();
    let first = json!({"token": harness.user().revocable_token("first").await.unwrap()});
    survives_with_one_more_run(&harness, first, async {
        harness.user().revoke_token("first").await.unwrap()
    })
    .await;
}

#[tokio::test]
async fn a_plugins_certificate_is_renewed_when_it_expires() {
    let harness = harness!();
    let home = Home::with_plugin(&harness, "cat credential");
    let hand_out = |seconds| {
        let (certificate, key) = harness
            .plane()
            .client_certificate(&harness.user().name(), Duration::from_secs(seconds))
            .unwrap();
        home.hand_out(json!({"clientCertificateData": certificate, "clientKeyData": key}));
        json!({
            "client-certificate-data": BASE64_STANDARD.encode(certificate),
            "client-key-data": BASE64_STANDARD.encode(key),
        })
    };
    let first = hand_out(15);
    let _program = Program::start(&mut home.command(&harness, "plain")).await;
    hand_out(3600);
    until_refused(&harness, first).await;
    handles_an_object(&harness, "w").await;
    assert_eq!(home.runs(), 2);
}

#[tokio::test]
async fn a_broken_plugin_ends_start_up_with_its_command_and_its_stderr() {
    let harness = harness!();
    let cases = [
        ("echo 'run aws sso login' >&2; exit 3", "exit status: 3; its stderr: run aws sso login"),
        (
            "echo 'waiting for a browser' >&2; exec sleep 600",
            "no answer within 20s; its stderr: waiting for a browser",
        ),
        ("echo rubbish", "not an ExecCredential"),
        ("echo '{\"status\": {}}'", "no status.token"),
    ];
    let check = async |(script, says): (&str, &str)| {
        let home = Home::with_plugin(&harness, script);
        assert_says!(
            Program::failure(&mut home.command(&harness, "plain")).await,
            "credentials",
            "the exec plugin `sh`",
            says
        );
    };
    futures::future::join_all(cases.map(check)).await;
    let missing = Home::new(
        &harness,
        json!({"exec": {"command": "no-such-plugin", "installHint": "brew install it"}}),
    );
    assert_says!(
        Program::failure(&mut missing.command(&harness, "plain")).await,
        "`no-such-plugin`",
        "not found; brew install it"
    );
}

#[tokio::test]
async fn without_credentials_it_exits_and_says_where_it_looked() {
    let harness = harness!();
    let said = Program::failure(&mut fixture("plain")).await;
    assert_says!(
        said,
        "credentials",
        "KUBECONFIG: not set",
        "/nonexistent/.kube/config does not exist",
        "KUBERNETES_SERVICE_HOST"
    );
    for (user, says) in [
        (json!({}), "has no token"),
        (json!({"token": "wrong"}), "refuses"),
        (json!({"username": "a", "password": "b"}), "system:anonymous"),
    ] {
        let home = Home::new(&harness, user);
        assert_says!(
            Program::failure(&mut home.command(&harness, "plain")).await,
            "credentials",
            home.path("config").display(),
            says
        );
    }
}

#[tokio::test]
async fn in_a_pod_a_replaced_token_and_a_replaced_ca_are_picked_up() {
    let plane = Arc::new(ControlPlane::start().await.unwrap());
    let harness = harness!(plane.clone());
    let (mounted, first) =
        (Home::new(&harness, json!({})), harness.user().revocable_token("first").await.unwrap());
    let mount_ca =
        || mounted.write("ca.crt", fs::read_to_string(plane.certificate_authority()).unwrap());
    mount_ca();
    mounted.write("token", format!("{first}\n"));
    let mut command = fixture("plain");
    command
        .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .env("KUBERNETES_SERVICE_PORT", plane.url().rsplit(':').next().unwrap());
    let program =
        Program::start(command.env("OPERATOR_SERVICE_ACCOUNT_DIR", mounted.0.path())).await;
    assert_says!(
        program.until_logged("logged in").await,
        "the pod's service account",
        harness.user().name()
    );

    mounted.write("token", harness.user().token());
    harness.user().revoke_token("first").await.unwrap();
    until_refused(&harness, json!({"token": first})).await;
    handles_an_object(&harness, "new-token").await;
    assert_eq!(program.complaints(), [""; 0]);

    plane.replace_certificate_authority().unwrap();
    plane.start_api_server().await.unwrap();
    program
        .until_health("/readyz", 503, "certificate-authority of the pod's service account")
        .await;
    mount_ca();
    handles_an_object(&harness!(plane.clone()), "new-ca").await;
}

#[tokio::test]
async fn on_login_supplies_the_server_and_renews_the_token() {
    let harness = harness!();
    let mut command = fixture("plain,login");
    assert_says!(
        Program::failure(&mut command).await,
        "credentials",
        "from_a_vault/login",
        "TOKEN is not set"
    );
    command
        .env("TOKEN", harness.user().token())
        .env("SERVER", harness.plane().url())
        .env("CA", harness.plane().certificate_authority());
    let program = Program::start(command.args(["-n", harness.namespace()])).await;
    let mut names = (0..).map(|n| format!("w{n}"));
    until("a second login", async || {
        handles_an_object(&harness, &names.next()?).await;
        (program.log().matches("asking the vault").count() > 1).then_some(())
    })
    .await
    .unwrap();
}

async fn read_request(stream: &mut TcpStream) -> String {
    let mut request = String::new();
    while !request.ends_with("\r\n\r\n") {
        request.push(stream.read_u8().await.unwrap().into());
    }
    let length = request
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "))
        .map_or(0, |length| length.parse().unwrap());
    stream.take(length).read_to_string(&mut request).await.unwrap();
    request
}

#[tokio::test]
async fn an_oidc_token_is_refreshed_with_the_rotated_refresh_token() {
    let harness = harness!();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let issuer = format!("http://{}", listener.local_addr().unwrap());
    // The issuer hands out service-account tokens, which are JWTs that the real server accepts.
    let grants = [
        ("one", harness.user().revocable_token("first").await.unwrap(), "two"),
        ("two", harness.user().token().into(), "three"),
    ];
    let (endpoint, first) = (format!("{issuer}/token"), grants[0].1.clone());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let request = read_request(&mut stream).await;
            let grant = grants
                .iter()
                .find(|grant| request.contains(&format!("refresh_token={}&", grant.0)));
            let body = grant
                .map_or(
                    json!({"token_endpoint": endpoint}),
                    |grant| json!({"id_token": grant.1, "refresh_token": grant.2}),
                )
                .to_string();
            stream
                .write_all(
                    format!(
                        "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                        body.len()
                    )
                    .as_bytes(),
                )
                .await
                .unwrap();
        }
    });
    let expired =
        format!("e30.{}.x", base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(r#"{"exp":1}"#));
    let config = json!({
        "idp-issuer-url": issuer,
        "client-id": "operator",
        "id-token": expired,
        "refresh-token": "one",
    });
    let home = Home::new(&harness, json!({"auth-provider": {"name": "oidc", "config": config}}));
    let program = Program::start(&mut home.command(&harness, "plain")).await;
    harness.user().revoke_token("first").await.unwrap();
    until_refused(&harness, json!({"token": first})).await;
    handles_an_object(&harness, "w").await;
    assert_eq!(program.complaints(), [""; 0]);
    let stored = documents(&fs::read(home.path("config")).unwrap()).remove(0);
    let stored = &stored["users"][0]["user"]["auth-provider"]["config"];
    assert_eq!(
        (&stored["refresh-token"], &stored["id-token"]),
        (&json!("three"), &json!(harness.user().token()))
    );
    assert_eq!(fs::metadata(home.path("config")).unwrap().permissions().mode() & 0o777, 0o700);
}

#[tokio::test]
async fn it_works_through_a_connect_proxy_and_through_kubectl_proxy() {
    let harness = harness!();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut config = harness.plane().kubeconfig_with(json!({"token": harness.user().token()}));
    config["clusters"][0]["cluster"]["proxy-url"] =
        format!("http://{}", listener.local_addr().unwrap()).into();
    let (journal, server) = (harness.journal(), harness.plane().url().replace("https://", ""));
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            journal.note(read_request(&mut client).await);
            let mut server = TcpStream::connect(&server).await.unwrap();
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    let home = Home::new(&harness, json!({}));
    home.write("config", &config);
    let mut program = Program::start(&mut home.command(&harness, "plain")).await;
    handles_an_object(&harness, "tunnelled").await;
    assert!(harness.journal().count("CONNECT 127.0.0.1:") > 0);
    program.stop().await;

    let proxy = Program::spawn(harness.plane().kubectl().unwrap().args(["proxy", "--port=0"]));
    let address =
        proxy.until_logged("Starting to serve").await.rsplit(' ').next().unwrap().to_owned();
    config["clusters"][0]["cluster"] = json!({"server": format!("http://{address}")});
    config["users"] = json!([]);
    home.write("config", &config);
    let _program = Program::start(&mut home.command(&harness, "plain")).await;
    handles_an_object(&harness, "proxied").await;
}
