//! Runs a kubeconfig's exec plugin, within a time limit and without a terminal.

use std::{io::ErrorKind, process::Stdio, time::Duration};

use kube::config::{ExecConfig, ExecInteractiveMode};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};

use super::auth::{AuthError, ClientAuth, Located, exec};

const TIMEOUT: Duration = Duration::from_secs(20);
const OUTPUT_LIMIT: u64 = 1 << 20;

pub(super) async fn run(
    config: &ExecConfig,
    located: &Located,
    earlier: Option<&str>,
) -> Result<ClientAuth, AuthError> {
    let command =
        config.command.as_deref().ok_or_else(|| AuthError("the exec plugin has no command".into()))?;
    let refuse = |why: &str| AuthError(format!("the exec plugin `{command}` failed: {why}"));
    if config.interactive_mode == Some(ExecInteractiveMode::Always) {
        let why = "it has `interactiveMode: Always`, and an operator has nobody to ask; set IfAvailable";
        return Err(refuse(why));
    }
    let install_hint = config.install_hint.as_deref().unwrap_or("install it, or fix PATH").trim();
    let mut child = Command::new(command)
        .args(config.args.iter().flatten())
        .envs(exec::variables(config, located)?)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => refuse(&format!("it was not found; {install_hint}")),
            _ => refuse(&error.to_string()),
        })?;
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let (out, err) = (child.stdout.take(), child.stderr.take());
    let finish = async { tokio::join!(child.wait(), read(out, &mut stdout), read(err, &mut stderr)).0 };
    let why = match tokio::time::timeout(TIMEOUT, finish).await {
        Err(_) => format!("it gave no answer within {}s", TIMEOUT.as_secs()),
        Ok(Err(error)) => error.to_string(),
        Ok(Ok(status)) if !status.success() => status.to_string(),
        Ok(Ok(_)) => match exec::credentials(&stdout) {
            Ok(credentials) => return Ok(credentials),
            Err(why) => why.0,
        },
    };
    let said = exec::safe_stderr(&stderr, &stdout, config, earlier);
    Err(if said.is_empty() { refuse(&why) } else { refuse(&format!("{why}; its stderr: {said}")) })
}

/// What was read stays in `into` even if this is cancelled.
async fn read(pipe: Option<impl AsyncRead + Unpin>, into: &mut Vec<u8>) {
    let Some(mut pipe) = pipe.map(|pipe| pipe.take(OUTPUT_LIMIT)) else { return };
    while pipe.read_buf(into).await.is_ok_and(|count| count > 0) {}
}
