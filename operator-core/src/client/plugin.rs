//! Runs a kubeconfig's exec plugin, such as `aws eks get-token`, to get credentials.
//!
//! A plugin may hang, print without end, or leave a helper process running that inherits its pipes.
//! None of that may block the operator, so the time and the output have limits. `auth/exec.rs` has
//! the protocol: what the plugin is told, and how its output is read.

use std::{
    io::{self, ErrorKind, IsTerminal},
    pin::pin,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use kube::config::{ExecConfig, ExecInteractiveMode};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::{Child, Command},
    time::timeout,
};

use super::auth::{AuthError, ClientAuth, Located, exec};

/// How long a plugin may run if it has no terminal.
const TIMEOUT: Duration = Duration::from_secs(20);
/// How long a plugin may run in a terminal, where a person may have to answer it.
const INTERACTIVE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long to go on reading after the plugin has exited. The output may never end, since a helper
/// process that the plugin has left running keeps the pipes open.
const WAIT_FOR_LAST_OUTPUT: Duration = Duration::from_millis(250);
/// The most bytes that are read from each pipe.
const OUTPUT_LIMIT: u64 = 1 << 20;

#[derive(Default)]
struct Output {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
}

/// Runs the plugin once. `previous_token` is hidden if the plugin repeats it in an error.
pub(super) async fn run(
    config: &ExecConfig,
    located: &Located,
    previous_token: Option<&str>,
) -> Result<ClientAuth, AuthError> {
    let Some(command) = config.command.as_deref() else {
        return Err(AuthError("the exec plugin has no command".into()));
    };
    let is_interactive =
        config.interactive_mode != Some(ExecInteractiveMode::Never) && io::stdin().is_terminal();
    if config.interactive_mode == Some(ExecInteractiveMode::Always) && !is_interactive {
        let why = "it has `interactiveMode: Always`, and there is no terminal; run in one, or set \
                   IfAvailable";
        return Err(failed(command, why));
    }
    let child = Command::new(command)
        .args(config.args.iter().flatten())
        .envs(exec::variables(config, located, is_interactive)?)
        .stdin(if is_interactive { Stdio::inherit() } else { Stdio::null() })
        .stdout(Stdio::piped())
        .stderr(if is_interactive { Stdio::inherit() } else { Stdio::piped() })
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| failed(command, &why_not_started(config, &error)))?;

    let mut output = Output::default();
    let time_limit = if is_interactive { INTERACTIVE_TIMEOUT } else { TIMEOUT };
    let exit = timeout(time_limit, wait_for_exit(child, &mut output)).await;
    let why = match exit {
        Err(_) => format!("it gave no answer within {}s", time_limit.as_secs()),
        Ok(Err(error)) => error.to_string(),
        Ok(Ok(status)) if !status.success() => status.to_string(),
        Ok(Ok(_)) => match exec::credentials(&output.stdout, config.api_version.as_deref()) {
            Ok(credentials) => return Ok(credentials),
            Err(why) => why.0,
        },
    };
    let stderr = exec::safe_stderr(&output.stderr, &output.stdout, config, previous_token);
    if stderr.is_empty() {
        Err(failed(command, &why))
    } else {
        Err(failed(command, &format!("{why}; its stderr: {stderr}")))
    }
}

/// Reads the plugin's output until the plugin exits. If this is cancelled, the plugin is killed,
/// and what was read stays in `output`.
async fn wait_for_exit(mut child: Child, output: &mut Output) -> io::Result<ExitStatus> {
    let mut stdout = child.stdout.take();
    let mut stderr = child.stderr.take();
    let status = {
        let mut reading = pin!(async {
            tokio::join!(
                read(stdout.as_mut(), &mut output.stdout),
                read(stderr.as_mut(), &mut output.stderr)
            )
        });
        tokio::select! {
            _ = &mut reading => child.wait().await,
            status = child.wait() => {
                let _ = timeout(WAIT_FOR_LAST_OUTPUT, reading).await;
                status
            }
        }
    };
    // A process that the plugin has left running may still write to stderr. If the pipe were
    // closed, SIGPIPE would kill that process, so go on emptying the pipe.
    if let Some(mut stderr) = stderr {
        tokio::spawn(async move { tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await });
    }
    status
}

/// Reads until the pipe ends or fails, or the limit is reached.
async fn read(pipe: Option<impl AsyncRead + Unpin>, into: &mut Vec<u8>) {
    let Some(pipe) = pipe else { return };
    let mut pipe = pipe.take(OUTPUT_LIMIT);
    loop {
        match pipe.read_buf(into).await {
            Ok(0) | Err(_) => return,
            Ok(_) => {}
        }
    }
}

fn why_not_started(config: &ExecConfig, error: &io::Error) -> String {
    if error.kind() != ErrorKind::NotFound {
        return error.to_string();
    }
    let install_hint = config.install_hint.as_deref().unwrap_or("install it, or fix PATH");
    format!("it was not found; {}", install_hint.trim())
}

fn failed(command: &str, why: &str) -> AuthError {
    AuthError(format!("the exec plugin `{command}` failed: {why}"))
}
