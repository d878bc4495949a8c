//! Kubeconfig and token files as people save them.

use std::fs;

use operator_tests::*;

use crate::auth::short_lived_credentials::Home;

fn yaml(harness: &Harness) -> String {
    let server = harness.plane().url();
    format!(
        "# written by hand\napiVersion: v1\nkind: Config\npreferences:\ncurrent-context: ours\n\
         contexts:\n- name: ours\n  context: &base {{cluster: here, user: me, namespace: \"\"}}\n\
         - name: other\n  context:\n    <<: *base\n\
         clusters:\n- name: here\n  cluster:\n    server: {server}\n    \
         certificate-authority: certs/ca.crt\n    certificate-authority-data: \"\"\n\
         users:\n- name: unused\n  user:\n- name: me\n  user:\n    tokenFile: ./token\n"
    )
}

fn spellings(text: &str) -> Vec<Vec<u8>> {
    let windows = text.replace('\n', "\r\n");
    let marked = format!("\u{feff}{windows}");
    let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
    vec![
        text.into(),
        text.trim_end().into(),
        windows.into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        marked.clone().into(),
    ]
}

fn home(harness: &Harness) -> Home {
    let home = Home::new(harness, json!({}));
    fs::create_dir(home.path("certs")).unwrap();
    fs::copy(harness.plane().certificate_authority(), home.path("certs/ca.crt")).unwrap();
    home.write("token", harness.user().token());
    home.write("config", yaml(harness));
    home
}

async fn logs_in(harness: &Harness, command: &mut std::process::Command) {
    assert_says!(Program::spawn(command).until_logged("logged in").await, harness.user().name());
}

#[tokio::test]
async fn every_encoding_and_line_ending_logs_in() {
    let harness = harness!();
    let home = home(&harness);
    let authority = fs::read_to_string(harness.plane().certificate_authority()).unwrap();
    for ((config, token), authority) in spellings(&yaml(&harness))
        .into_iter()
        .zip(spellings(&format!("{}\n", harness.user().token())))
        .zip(spellings(&authority))
    {
        for (name, bytes) in [("config", config), ("token", token), ("certs/ca.crt", authority)] {
            fs::write(home.path(name), bytes).unwrap();
        }
        logs_in(&harness, home.command(&harness, "plain").args(["--context", "other"])).await;
    }
}

#[tokio::test]
async fn a_list_is_merged_first_come_first_served_and_may_have_gaps() {
    let harness = harness!();
    let home = home(&harness);
    home.write("empty", "");
    home.write("first", "current-context: other\nclusters: []\nusers: null\n");
    home.write("last", "current-context: missing\nusers: [{name: me, user: {token: wrong}}]\n");
    let list = std::env::join_paths(
        ["missing", "empty", "first", "config", "last"].map(|name| home.path(name)),
    )
    .unwrap();
    logs_in(&harness, home.command(&harness, "plain").env("KUBECONFIG", list)).await;
}

#[tokio::test]
async fn a_broken_file_is_named_with_the_cause_and_never_quoted() {
    let harness = harness!();
    let good = yaml(&harness);
    let cases: [(&str, Vec<u8>, &str); 10] = [
        ("config", format!("{good}\ttoken: [MARKER").into(), "not valid YAML at line"),
        ("config", b"\xff\xfea".into(), "not text"),
        ("config", b"MARKER".into(), "not a kubeconfig"),
        ("config", good.replace("current-context: ours", "").into(), "no current-context"),
        ("config", good.replace("user: me", "user: you").into(), "no user named \"you\""),
        (
            "config",
            good.replace("tokenFile: ./token", "token: [MARKER]").into(),
            "`token` has the wrong type",
        ),
        (
            "config",
            good.replace("data: \"\"", "data: MARKER!")
                .replace("certificate-authority:", "unused:")
                .into(),
            "not base64",
        ),
        ("token", b"MARKER\nsecond line\n".into(), "a line break"),
        ("token", b"\n".into(), "the token is empty"),
        ("certs/ca.crt", b"MARKER".into(), "no PEM block"),
    ];
    for (name, content, says) in cases {
        let home = home(&harness);
        fs::write(home.path(name), content).unwrap();
        // A broken kubeconfig must not fall through to the pod's service account.
        let said = Program::failure(
            home.command(&harness, "plain")
                .env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
                .env("KUBERNETES_SERVICE_PORT", "1"),
        )
        .await;
        assert_says!(said, home.0.path().display(), name, says);
        assert!(!said.contains("MARKER"), "{said}");
    }
}
