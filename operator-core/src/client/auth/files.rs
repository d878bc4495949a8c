//! Reads the text and PEM files that a kubeconfig names.
//!
//! The files have secrets in them, so an error names the file and never quotes its content.

use std::{fmt::Display, fs::File, io::Read, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use encoding_rs::UTF_8;

use super::AuthError;

/// The most bytes that a file may have. This bounds the memory if a path names the wrong file, such
/// as a device that never ends.
const FILE_LIMIT: u64 = 16 << 20;

/// Reads a text file. It may be in UTF-8, or in UTF-16 with a byte order mark, which PowerShell
/// writes.
pub fn text(path: &Path) -> Result<String, AuthError> {
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(|error| error_in(path, error))?;
    // One byte more than the limit shows that the file is too large.
    file.take(FILE_LIMIT + 1).read_to_end(&mut bytes).map_err(|error| error_in(path, error))?;
    if bytes.len() as u64 > FILE_LIMIT {
        return Err(error_in(path, "it is larger than 16 MiB"));
    }
    // `decode` switches to UTF-16 if it finds that byte order mark.
    let (text, _encoding, is_malformed) = UTF_8.decode(&bytes);
    if is_malformed {
        return Err(error_in(path, "it is not text; save it as UTF-8"));
    }
    Ok(text.into())
}

pub(super) fn error_in(path: &Path, why: impl Display) -> AuthError {
    AuthError(format!("{}: {why}", path.display()))
}

/// The PEM that a kubeconfig gives as `<field>-data` or as the file `<field>`; `None` if it gives
/// neither. `field` is used only in errors.
pub fn pem(
    field: &str,
    data: Option<&str>,
    file: Option<&str>,
) -> Result<Option<Vec<u8>>, AuthError> {
    let (pem, place) = match (data, file) {
        (Some(data), _) => {
            let bytes = BASE64_STANDARD.decode(data.split_whitespace().collect::<String>());
            let bytes = bytes
                .map_err(|_| AuthError(format!("{field}-data is not base64 of a PEM file")))?;
            let (pem, _encoding, _is_malformed) = UTF_8.decode(&bytes);
            (pem.into_owned(), format!("{field}-data"))
        }
        (None, Some(file)) => {
            let pem = text(Path::new(file)).map_err(|why| AuthError(format!("{field} {why}")))?;
            (pem, format!("{field} {file}"))
        }
        (None, None) => return Ok(None),
    };
    if !pem.contains("-----BEGIN ") {
        return Err(AuthError(format!("{place} holds no PEM block")));
    }
    Ok(Some(pem.into_bytes()))
}
