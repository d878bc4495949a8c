//! An operator as a process beside the node, with the rules that its `rbac` prints. Unlike a pod, it is
//! back at once after kill -9, since it holds no Lease.

use std::{fs, process::Command};

use kube::config::Kubeconfig;
use operator_testkit::until;
use tempfile::TempDir;

use super::{TestNamespace, output};
use crate::{Program, documents};

pub struct OperatorProcess {
    program: Program,
    command: Command,
    /// Has the kubeconfig.
    _folder: TempDir,
}

impl OperatorProcess {
    /// Installs the operator's CRDs, and starts it for this namespace.
    pub async fn start(namespace: &TestNamespace, binary: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let flags = ["-n", &namespace.name, "--own-namespace", &namespace.name];
        let crds = output(Program::command(binary).arg("crds")).unwrap();
        let rbac = output(Program::command(binary).arg("rbac").args(flags)).unwrap();
        let file = folder.path().join("objects.yaml");
        fs::write(&file, format!("{crds}\n---\n{rbac}")).unwrap();
        namespace.kubectl(&["apply", "--server-side", "-f", file.to_str().unwrap()]).await;

        let objects = documents(rbac.as_bytes());
        let account = objects.iter().find(|object| object["kind"] == "ServiceAccount").unwrap();
        let account = account["metadata"]["name"].as_str().unwrap();
        let token = namespace.kubectl(&["create", "token", account]).await;
        let mut kubeconfig = Kubeconfig::read_from(xtask::node::kubeconfig()).unwrap();
        kubeconfig.auth_infos[0].auth_info.as_mut().unwrap().token = Some(token.into());
        let file = folder.path().join("kubeconfig");
        fs::write(&file, serde_json::to_string(&kubeconfig).unwrap()).unwrap();

        let mut doctor = Program::command(binary);
        doctor.env("KUBECONFIG", &file).arg("doctor").args(flags).arg("--leader-elect=false");
        until("the CRDs and the roles", async || output(&mut doctor).ok()).await.unwrap();
        let mut command = Program::command(binary);
        command.env("KUBECONFIG", file).args(flags);
        Self { program: Program::start(&mut command).await, command, _folder: folder }
    }

    /// Replaces the process by one that also has these variables, as a new release would.
    pub async fn release(&mut self, variables: &[(&str, &str)]) {
        self.program.stop().await;
        self.program = Program::start(self.command.envs(variables.iter().copied())).await;
    }

    pub async fn kill_and_restart(&mut self) {
        self.program.kill();
        self.program = Program::start(&mut self.command).await;
    }
}
