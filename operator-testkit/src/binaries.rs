//! Finds etcd and kube-apiserver, or installs them into a cache.
//!
//! The SDK's xtask compiles this file too, to fetch them before any long build. So it uses only
//! `progress` from this crate, and no large dependency.

use std::{
    env,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::progress;

const DEFAULT_VERSION: &str = "1.34.3";
const ARCHIVES: &str =
    "https://github.com/kubernetes-sigs/controller-tools/releases/download/envtest-v1.34.1";
const ARCHIVE_SHA512: [(&str, &str); 4] = [
    (
        "linux-amd64",
        "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
    ),
    (
        "linux-arm64",
        "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
    ),
    (
        "darwin-amd64",
        "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
    ),
    (
        "darwin-arm64",
        "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffcaf759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
    ),
];

/// The folder that holds the control plane's programs.
pub(crate) fn find_or_install() -> Result<PathBuf> {
    let variable = |name: &str| env::var_os(name).filter(|value| !value.is_empty());
    if let Some(assets) = variable("KUBEBUILDER_ASSETS").map(PathBuf::from) {
        ensure!(
            is_complete(&assets),
            "KUBEBUILDER_ASSETS is {}, which lacks etcd or kube-apiserver; fix it or unset it",
            assets.display()
        );
        return Ok(assets);
    }
    let asked = variable("OPERATOR_TESTKIT_VERSION")
        .map(|version| version.to_string_lossy().trim_start_matches('v').to_owned());
    let version = asked.as_deref().unwrap_or(DEFAULT_VERSION);
    ensure!(
        version.split('.').all(|part| part.parse::<u16>().is_ok()),
        "OPERATOR_TESTKIT_VERSION is {version:?}; write a Kubernetes version, like 1.31"
    );
    let caches = variable("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    let cache = caches.unwrap_or_else(env::temp_dir).join("operator-testkit");
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    // Lock the cache, since test binaries run in parallel.
    let lock = File::create(cache.join("lock")).context("cannot open the cache's lock")?;
    let waiting = progress::report("waiting for another process to install the control plane");
    lock.lock().context("cannot lock the cache")?;
    drop(waiting);

    let home = cache.join(version);
    if home.join("installed").exists() && is_complete(&home.join("bin")) {
        return Ok(home.join("bin"));
    }
    let on_path = on_path("kube-apiserver").and_then(|path| Some(path.parent()?.to_owned()));
    if let Some(folder) = on_path.filter(|folder| asked.is_none() && is_complete(folder)) {
        return Ok(folder);
    }
    install(&home, version)?;
    fs::write(home.join("installed"), "").context("cannot mark the installation as whole")?;
    Ok(home.join("bin"))
}

/// A program in `folder`, or else on PATH.
pub(crate) fn program(folder: &Path, name: &str) -> Option<PathBuf> {
    Some(folder.join(name)).filter(|path| path.is_file()).or_else(|| on_path(name))
}

fn is_complete(folder: &Path) -> bool {
    folder.join("kube-apiserver").is_file() && program(folder, "etcd").is_some()
}

pub(crate) fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// Writes straight to stderr, since the test harness captures `eprintln!` until a test fails.
fn say(progress: &str) {
    let _ = writeln!(std::io::stderr(), "operator-testkit: {progress}");
}

fn install(home: &Path, version: &str) -> Result<()> {
    let _installing = progress::report("installing the control plane");
    let mut failures = Vec::new();
    if let Some(conda) = ["micromamba", "mamba", "conda"].into_iter().find_map(on_path) {
        say(&format!(
            "installing Kubernetes {version} into {} with {}",
            home.display(),
            conda.display()
        ));
        let _ = fs::remove_dir_all(home);
        let packages = [
            format!("kubernetes-server={version}"),
            format!("kubernetes-client={version}"),
            "etcd".into(),
        ];
        let create =
            ["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
        match run(Command::new(conda).args(create).arg(home).args(packages)) {
            Ok(()) => return Ok(()),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    let os = if cfg!(target_os = "macos") { "darwin" } else { env::consts::OS };
    let platform = format!(
        "{os}-{}",
        env::consts::ARCH.replace("x86_64", "amd64").replace("aarch64", "arm64")
    );
    let archive =
        ARCHIVE_SHA512.iter().find(|(known, _)| *known == platform && version.starts_with("1.34"));
    let url = format!("{ARCHIVES}/envtest-v1.34.1-{platform}.tar.gz");
    match archive.map(|(_, sha512)| download(&url, sha512, home)) {
        Some(Ok(())) => return Ok(()),
        Some(Err(error)) => failures.push(format!("{error:#}")),
        None => failures
            .push(format!("no envtest archive is known for Kubernetes {version} on {platform}")),
    }
    bail!(
        "cannot install etcd and kube-apiserver: {}. Put them in a folder and set \
         KUBEBUILDER_ASSETS to it, or put micromamba on PATH, which installs them from conda-forge",
        failures.join("; ")
    )
}

fn download(url: &str, sha512: &str, home: &Path) -> Result<()> {
    say(&format!("downloading {url} into {}", home.display()));
    let _ = fs::remove_dir_all(home);
    fs::create_dir_all(home).with_context(|| format!("cannot make {}", home.display()))?;
    let archive = home.join("envtest.tar.gz");
    let limits = ["--connect-timeout", "20", "--max-time", "1800", "--max-filesize", "1000000000"];
    let flags = ["--fail", "--location", "--progress-bar"];
    run(Command::new("curl").args(flags).args(limits).arg("--output").arg(&archive).arg(url))?;
    let found = hex_sha512(&fs::read(&archive).context("cannot read the download")?);
    if found != sha512 {
        let _ = fs::remove_file(&archive);
        bail!("{url} has the SHA-512 {found}, not the published one");
    }
    run(Command::new("tar").arg("-xzf").arg(&archive).arg("-C").arg(home))?;
    fs::rename(home.join("controller-tools/envtest"), home.join("bin"))
        .context("cannot unpack the archive")?;
    fs::remove_file(archive).context("cannot unpack the archive")
}

fn hex_sha512(bytes: &[u8]) -> String {
    hmac_sha512::Hash::hash(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let status = command
        .stdin(Stdio::null())
        .stdout(std::io::stderr())
        .status()
        .with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} failed with {status}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{io::Read, net::TcpListener};

    use super::*;

    #[test]
    fn a_downloaded_archive_is_unpacked_only_if_its_checksum_is_right() {
        let folder = tempfile::tempdir().unwrap();
        let content = folder.path().join("controller-tools/envtest");
        fs::create_dir_all(&content).unwrap();
        ["etcd", "kube-apiserver"]
            .iter()
            .for_each(|name| fs::write(content.join(name), name).unwrap());
        let archive = Command::new("tar")
            .args(["-czf", "-", "controller-tools"])
            .current_dir(&folder)
            .output()
            .unwrap()
            .stdout;
        let sha512 = hex_sha512(&archive);
        assert!(hex_sha512(b"abc").starts_with("ddaf35a193617aba"));

        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/envtest.tar.gz", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().take(2).flatten() {
                assert!(stream.read(&mut [0; 4096]).unwrap() > 0);
                write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", archive.len())
                    .unwrap();
                stream.write_all(&archive).unwrap();
            }
        });
        let home = folder.path().join("home");
        assert!(download(&url, "0", &home).unwrap_err().to_string().contains("SHA-512"));
        assert!(!is_complete(&home.join("bin")));
        download(&url, &sha512, &home).unwrap();
        assert_eq!(fs::read_to_string(home.join("bin/etcd")).unwrap(), "etcd");
    }
}
