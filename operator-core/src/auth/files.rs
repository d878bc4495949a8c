//! Reads text as people save it.

use std::{fs::File, io::Read, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};

use super::AuthError;

const FILE_LIMIT: u64 = 16 << 20;

/// A text file in UTF-8 or, with a byte order mark, UTF-16, which PowerShell writes.
pub fn text(path: &Path) -> Result<String, AuthError> {
    let refuse = |why: &dyn std::fmt::Display| AuthError(format!("{}: {why}", path.display()));
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_LIMIT + 1).read_to_end(&mut bytes))
        .map_err(|error| refuse(&error))?;
    if bytes.len() as u64 > FILE_LIMIT {
        return Err(refuse(&"it is larger than 16 MiB"));
    }
    decode(&bytes).ok_or_else(|| refuse(&"it is not text; save it as UTF-8"))
}

pub(super) fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (pairs, []) => String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok(),
        _ => None,
    };
    let text = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => String::from_utf8(rest.into()).ok(),
    };
    text.filter(|text| !text.contains('\0'))
}

/// The PEM that a kubeconfig gives as `<field>-data` or as the file `<field>`.
pub fn pem(field: &str, data: Option<&str>, file: Option<&str>) -> Result<Option<Vec<u8>>, AuthError> {
    let (pem, place) = match (data, file) {
        (Some(data), _) => {
            let decoded = BASE64_STANDARD
                .decode(data.split_whitespace().collect::<String>())
                .ok()
                .and_then(|bytes| decode(&bytes));
            (
                decoded.ok_or_else(|| AuthError(format!("{field}-data is not base64 of a PEM file")))?,
                format!("{field}-data"),
            )
        }
        (None, Some(file)) => (
            text(Path::new(file)).map_err(|why| AuthError(format!("{field} {why}")))?,
            format!("{field} {file}"),
        ),
        (None, None) => return Ok(None),
    };
    if !pem.contains("-----BEGIN ") {
        return Err(AuthError(format!("{place} holds no PEM block")));
    }
    Ok(Some(pem.into_bytes()))
}
