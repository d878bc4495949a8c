//! Reads the text and PEM files that a kubeconfig names.

use std::{fs::File, io::Read, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use encoding_rs::UTF_8;

use super::AuthError;

const FILE_LIMIT: u64 = 16 << 20;

/// A text file in UTF-8 or, with a byte order mark, UTF-16, which PowerShell writes.
pub fn text(path: &Path) -> Result<String, AuthError> {
    let refuse = |why: &dyn std::fmt::Display| AuthError(format!("{}: {why}", path.display()));
    let mut bytes = Vec::new();
    let file = File::open(path).map_err(|error| refuse(&error))?;
    file.take(FILE_LIMIT + 1).read_to_end(&mut bytes).map_err(|error| refuse(&error))?;
    if bytes.len() as u64 > FILE_LIMIT {
        return Err(refuse(&"it is larger than 16 MiB"));
    }
    let (text, _, is_malformed) = UTF_8.decode(&bytes);
    if is_malformed { Err(refuse(&"it is not text; save it as UTF-8")) } else { Ok(text.into()) }
}

/// The PEM that a kubeconfig gives as `<field>-data` or as the file `<field>`.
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
            (UTF_8.decode(&bytes).0.into_owned(), format!("{field}-data"))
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
