//! Runs a kubeconfig's exec plugin, within a time limit.

use std::{
    io::{ErrorKind, IsTerminal},
    pin::pin,
    process::Stdio,
    time::Duration,
};

use kube::config::{ExecConfig, ExecInteractiveMode};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};

use super::auth::{AuthError, ClientAuth, Located, exec};

const TIMEOUT: Duration = Duration::from_secs(20);
/// A person may have to answer it.
const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(300);
/// For output that is still on its way when the plugin ends. A helper that it left running keeps
/// the pipes open.
const LAST_OUTPUT: Duration = Duration::from_millis(250);
const OUTPUT_LIMIT: u64 = 1 << 20;

pub(super) async fn run(
    config: &ExecConfig,
    located: &Located,
    earlier: Option<&str>,
) -> Result<ClientAuth, AuthError> {
    let command = config
        .command
        .as_deref()
        .ok_or_else(|| AuthError("the exec plugin has no command".into()))?;
    let refuse = |why: &str| AuthError(format!("the exec plugin `{command}` failed: {why}"));
    let is_interactive = config.interactive_mode != Some(ExecInteractiveMode::Never)
        && std::io::stdin().is_terminal();
    if config.interactive_mode == Some(ExecInteractiveMode::Always) && !is_interactive {
        let why = "it has `interactiveMode: Always`, and there is no terminal; run in one, or set \
                   IfAvailable";
        return Err(refuse(why));
    }
    let install_hint = config.install_hint.as_deref().unwrap_or("install it, or fix PATH").trim();
    let mut child = Command::new(command)
        .args(config.args.iter().flatten())
        .envs(exec::variables(config, located, is_interactive)?)
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .stderr(if is_interactive { Stdio::inherit() } else { Stdio::piped() })
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| match error.kind() {
            ErrorKind::NotFound => refuse(&format!("it was not found; {install_hint}")),
            _ => refuse(&error.to_string()),
        })?;
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let (mut out, mut err) = (child.stdout.take(), child.stderr.take());
    let finish = async {
        let mut reading = pin!(async {
            tokio::join!(read(out.as_mut(), &mut stdout), read(err.as_mut(), &mut stderr))
        });
        tokio::select! {
            _ = &mut reading => child.wait().await,
            status = child.wait() => {
                let _ = tokio::time::timeout(LAST_OUTPUT, reading).await;
                status
            }
        }
    };
    let limit = if is_interactive { INTERACTIVE_TIMEOUT } else { TIMEOUT };
    let ended = tokio::time::timeout(limit, finish).await;
    // The helper would be killed for writing to a closed pipe.
    if let Some(mut err) = err.filter(|_| ended.is_ok()) {
        tokio::spawn(async move { tokio::io::copy(&mut err, &mut tokio::io::sink()).await });
    }
    let why = match ended {
        Err(_) => format!("it gave no answer within {}s", limit.as_secs()),
        Ok(Err(error)) => error.to_string(),
        Ok(Ok(status)) if !status.success() => status.to_string(),
        Ok(Ok(_)) => match exec::credentials(&stdout, config.api_version.as_deref()) {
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
