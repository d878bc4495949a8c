//! Tells one build of the operator from another.
//!
//! A handler that a bug has parked gets another attempt once the fix is deployed. The crate's
//! version would not do as the sign of that, since many teams never change it.

use std::{fs::File, io, sync::LazyLock};

use operator_core::json::digest::BytesDigester;

/// A digest of the running executable; empty if that cannot be read. The first call reads the whole
/// file, which takes some tens of milliseconds.
pub(crate) fn id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| digest_of_executable().unwrap_or_default());
    &ID
}

fn digest_of_executable() -> io::Result<String> {
    let mut digester = BytesDigester::default();
    io::copy(&mut File::open(std::env::current_exe()?)?, &mut digester)?;
    Ok(digester.finish().to_string())
}
