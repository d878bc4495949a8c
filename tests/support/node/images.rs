//! The images that the tests run. Each function gives its images to the node.

use std::{
    fs,
    path::{Path, PathBuf},
};

use operator_runtime::prelude::Result;
use xtask::node::conda_prefix;

use super::Image;

/// The user of the databases' official images.
const DATABASE_USER: u32 = 999;

/// What the official image does with `POSTGRES_PASSWORD` and `PGDATA`.
const POSTGRES_ENTRYPOINT: &str = r#"#!/bin/sh
set -e
if [ ! -f "$PGDATA/PG_VERSION" ]; then
    echo "$POSTGRES_PASSWORD" >/tmp/password
    initdb --username=postgres --pwfile=/tmp/password --auth-host=scram-sha-256 --no-sync
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
fi
exec postgres -c 'listen_addresses=*' "$@"
"#;

/// An image that runs a line of shell.
pub fn script(name: &str, line: &str) -> Result<()> {
    Image::new(name)?.busybox()?.load(&["sh", "-c", line])
}

/// An image that does nothing until it is told to stop.
pub fn idle(name: &str) -> Result<()> {
    script(name, "trap exit TERM; sleep 100000 & wait")
}

/// An image whose container crashes before it runs, so that it is never ready for even a moment.
pub fn broken(name: &str) -> Result<()> {
    Image::new(name)?.busybox()?.load(&["/missing"])
}

/// An operator as the template's Dockerfile packs it: with a few libraries, and no shell.
pub fn operator(name: &str, binary: &Path) -> Result<()> {
    let image = Image::new(name)?.copy(binary, "/operator")?.distroless_libraries_of(binary)?;
    image.user(65532).load(&["/operator"])
}

pub fn postgres(name: &str) -> Result<()> {
    let programs = ["postgres", "initdb", "psql", "pg_isready", "pg_dump", "pg_restore"];
    let mut image = with_conda_programs(name, &programs)?;
    // The server loads these by itself: its catalog, extensions and time zones.
    let prefix = conda_prefix();
    image = image.copy(prefix.join("share"), prefix.join("share"))?;
    for module in ["plpgsql", "pgcrypto", "dict_snowball"] {
        let library = prefix.join("lib").join(module).with_extension("so");
        image = image.copy(&library, &library)?.libraries_of(&library)?;
    }
    let account = format!("postgres:x:{DATABASE_USER}:{DATABASE_USER}::/tmp:/bin/sh\n");
    image.file("/etc/passwd", &account)?.file("/start", POSTGRES_ENTRYPOINT)?.load(&["/start"])
}

pub fn valkey(name: &str) -> Result<()> {
    with_conda_programs(name, &["valkey-server", "valkey-cli"])?.load(&["valkey-server"])
}

/// conda-forge's programs find their files by absolute paths. So they keep their paths in the image,
/// and get links on its PATH.
fn with_conda_programs(name: &str, programs: &[&str]) -> Result<Image> {
    let mut image = Image::new(name)?.busybox()?.user(DATABASE_USER);
    for program in programs {
        let path: PathBuf = conda_prefix().join("bin").join(program);
        image = image.copy(&path, &path)?.libraries_of(&path)?;
        std::os::unix::fs::symlink(&path, image.path("bin").join(program))?;
    }
    fs::create_dir_all(image.path("etc"))?;
    Ok(image)
}
