//! Tells one build of the operator from another.
//!
//! A handler that has failed for good is *parked*, and is not retried. If a bug was the cause, the
//! handler should run again once the fix is deployed, so a new build gives it another attempt. The
//! crate's version cannot show that the build is new, since many teams never change the version.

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
