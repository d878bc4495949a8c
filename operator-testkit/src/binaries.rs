//! Finds etcd and kube-apiserver, or installs them into a cache.
//!
//! The first of these that works is used:
//!
//! 1. The folder that `KUBEBUILDER_ASSETS` names, as for controller-runtime's envtest.
//! 2. An earlier installation in the cache, `~/.cache/operator-testkit/VERSION`.
//! 3. The programs on PATH, unless `OPERATOR_TESTKIT_VERSION` asks for a version.
//! 4. A new installation from conda-forge, if micromamba, mamba or conda is on PATH.
//! 5. A new installation from envtest's archive, whose checksum is verified.
//!
//! Each start of a control plane calls [`find_or_install`]. The SDK's xtask compiles this file too,
//! to fetch the programs before any long build. So the file uses only `progress` from this crate,
//! and no large dependency.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};

use crate::progress;

/// The Kubernetes version to install, unless `OPERATOR_TESTKIT_VERSION` names another.
const DEFAULT_VERSION: &str = "1.34.3";
/// Where the envtest archives are published.
const ARCHIVES: &str =
    "https://github.com/kubernetes-sigs/controller-tools/releases/download/envtest-v1.34.1";
/// The minor version of those archives. A request for any 1.34.x gets the same archive.
const ARCHIVED_VERSION: &str = "1.34";
/// Each platform that has an archive, and the published checksum of that archive.
const ARCHIVE_SHA512: [(&str, &str); 4] = [
    (
        "linux-amd64",
        "c5e7c237ae18a8c65d0df1214b864ecd19aa9ff4f1383dbd477c202546d778c0\
         f74efe15750ec38f57d8de26ba17cd62f404446cdd3c975399a5d4589de35cdd",
    ),
    (
        "linux-arm64",
        "bf13d2456183e66d084e28e1c9eed6a408fb77a06d8d1fd0461a7d9bc0c90b63\
         d29ea67870b28f80d1f992acb026007d6f43987753c859c81d6a78bc1ca2c903",
    ),
    (
        "darwin-amd64",
        "d9e0464dc1708c36ab41147b5e364c8b8e201eafc14c299dcbe58ebeaa82c651\
         b8e834647167a951ded8c6d08c616aadbae1673a54743f9c8fa15a278c78c0c0",
    ),
    (
        "darwin-arm64",
        "43d7c10b74100d20044df7c73be03e26f8243a9cb7c1d3035e581ee7bb0c7ffc\
         af759b9e182186b5bb2f47d1608835414ca443181a02d9ecb6c9cf04b43e3809",
    ),
];

/// Returns the folder that has the control plane's programs, after installing them if need be.
pub(crate) fn find_or_install() -> Result<PathBuf> {
    if let Some(assets) = variable("KUBEBUILDER_ASSETS").map(PathBuf::from) {
        ensure!(
            has_control_plane(&assets),
            "KUBEBUILDER_ASSETS is {}, which lacks etcd or kube-apiserver; fix it or unset it",
            assets.display()
        );
        return Ok(assets);
    }
    let requested = requested_version()?;
    let version = requested.as_deref().unwrap_or(DEFAULT_VERSION);
    let cache = cache_folder()?;
    let _lock = lock_cache(&cache)?;

    let home = cache.join(version);
    let programs = home.join("bin");
    // This file is written last, so an installation that was interrupted lacks it.
    let finished_marker = home.join("installed");
    if finished_marker.exists() && has_control_plane(&programs) {
        return Ok(programs);
    }
    // The programs on PATH may be of any version, so they are used only if no version is asked for.
    if requested.is_none()
        && let Some(folder) = control_plane_on_path()
    {
        return Ok(folder);
    }
    install(&home, version)?;
    fs::write(finished_marker, "").context("cannot mark the installation as whole")?;
    Ok(programs)
}

/// An environment variable. An empty variable counts as unset.
fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// The Kubernetes version that the environment asks for, without a leading `v`.
fn requested_version() -> Result<Option<String>> {
    let Some(value) = variable("OPERATOR_TESTKIT_VERSION") else { return Ok(None) };
    let version = value.to_string_lossy().trim_start_matches('v').to_owned();
    ensure!(
        version.split('.').all(|part| part.parse::<u16>().is_ok()),
        "OPERATOR_TESTKIT_VERSION is {version:?}; write a Kubernetes version, like 1.31"
    );
    Ok(Some(version))
}

/// Makes the testkit's folder among the user's caches, and returns its path.
fn cache_folder() -> Result<PathBuf> {
    let caches = if let Some(caches) = variable("XDG_CACHE_HOME") {
        PathBuf::from(caches)
    } else if let Some(home) = env::home_dir() {
        home.join(".cache")
    } else {
        env::temp_dir()
    };
    let cache = caches.join("operator-testkit");
    fs::create_dir_all(&cache).with_context(|| format!("cannot make {}", cache.display()))?;
    Ok(cache)
}

/// Locks the cache until the returned file is dropped. Test binaries may run in parallel, and only
/// one of them must install the programs.
fn lock_cache(cache: &Path) -> Result<File> {
    let lock = File::create(cache.join("lock")).context("cannot open the cache's lock")?;
    let _waiting = progress::report("waiting for another process to install the control plane");
    lock.lock().context("cannot lock the cache")?;
    Ok(lock)
}

/// The path of the program `name` in `folder`, or else on PATH.
pub(crate) fn program(folder: &Path, name: &str) -> Option<PathBuf> {
    let in_folder = folder.join(name);
    if in_folder.is_file() { Some(in_folder) } else { on_path(name) }
}

/// The path of the program `name` on PATH.
pub(crate) fn on_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

/// Whether `folder` has kube-apiserver, and etcd is beside it or on PATH.
fn has_control_plane(folder: &Path) -> bool {
    folder.join("kube-apiserver").is_file() && program(folder, "etcd").is_some()
}

/// The folder of the first kube-apiserver on PATH, if etcd can be found too.
fn control_plane_on_path() -> Option<PathBuf> {
    let server = on_path("kube-apiserver")?;
    let folder = server.parent()?;
    if has_control_plane(folder) { Some(folder.to_owned()) } else { None }
}

/// Writes straight to stderr, since the test runner captures `eprintln!` until a test fails.
fn say(progress: &str) {
    let _ = writeln!(std::io::stderr(), "operator-testkit: {progress}");
}

/// Installs the programs into `home/bin`. If each way fails, the error says why for each.
fn install(home: &Path, version: &str) -> Result<()> {
    let _installing = progress::report("installing the control plane");
    let mut failures = Vec::new();
    if let Some(conda) = ["micromamba", "mamba", "conda"].into_iter().find_map(on_path) {
        match install_with_conda(&conda, home, version) {
            Ok(()) => return Ok(()),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    match install_from_archive(home, version) {
        Ok(()) => return Ok(()),
        Err(error) => failures.push(format!("{error:#}")),
    }
    bail!(
        "cannot install etcd and kube-apiserver: {}. Put them in a folder and set \
         KUBEBUILDER_ASSETS to it, or put micromamba on PATH, which installs them from conda-forge",
        failures.join("; ")
    )
}

fn install_with_conda(conda: &Path, home: &Path, version: &str) -> Result<()> {
    let place = home.display();
    say(&format!("installing Kubernetes {version} into {place} with {}", conda.display()));
    // An installation that was interrupted may have left files behind.
    let _ = fs::remove_dir_all(home);
    let mut command = Command::new(conda);
    command.args(["create", "--yes", "--override-channels", "--channel", "conda-forge"]);
    command.arg("--prefix").arg(home);
    command.arg(format!("kubernetes-server={version}"));
    command.arg(format!("kubernetes-client={version}"));
    command.arg("etcd");
    run(&mut command)
}

fn install_from_archive(home: &Path, version: &str) -> Result<()> {
    let platform = platform();
    match ARCHIVE_SHA512.iter().find(|(known, _)| *known == platform) {
        Some((_, sha512)) if version.starts_with(ARCHIVED_VERSION) => {
            download(&format!("{ARCHIVES}/envtest-v1.34.1-{platform}.tar.gz"), sha512, home)
        }
        _ => bail!("no envtest archive is known for Kubernetes {version} on {platform}"),
    }
}

/// This machine's platform as Go names it, such as `linux-amd64`.
fn platform() -> String {
    let os = match env::consts::OS {
        "macos" => "darwin",
        other => other,
    };
    let architecture = match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    format!("{os}-{architecture}")
}

/// Downloads an envtest archive, and unpacks it into `home/bin` if it has the checksum `sha512`.
fn download(url: &str, sha512: &str, home: &Path) -> Result<()> {
    say(&format!("downloading {url} into {}", home.display()));
    // An installation that was interrupted may have left files behind.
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

/// Runs a command to its end. All its output goes to stderr, where the user sees the progress.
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
        for name in ["etcd", "kube-apiserver"] {
            fs::write(content.join(name), name).unwrap();
        }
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
        assert!(!has_control_plane(&home.join("bin")));
        download(&url, &sha512, &home).unwrap();
        assert_eq!(fs::read_to_string(home.join("bin/etcd")).unwrap(), "etcd");
    }
}
