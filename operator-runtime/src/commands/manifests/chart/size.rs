//! Tells whether Helm can store a release of the chart.
//!
//! Helm stores each release in one Secret, which holds at most 1 MiB. The release has the chart's
//! files in base64 and the rendered objects as text. Helm compresses all that with gzip, and encodes
//! the result in base64 again. So each CRD counts twice, and only compressing it shows for how much.

use base64::{Engine, prelude::BASE64_STANDARD};
use miniz_oxide::deflate::compress_to_vec;

use super::Descriptions;
use crate::{
    Error,
    commands::manifests::{Files, Installation, yaml},
};

const SECRET_LIMIT: usize = 1 << 20;
/// Helm's compressor is not ours, and the release also has the user's values.
const WARN_FROM: usize = SECRET_LIMIT / 100 * 95;
/// The usual level of gzip. Helm's own level is much slower, and gains little.
const COMPRESSION_LEVEL: u8 = 6;

/// The warning for a chart whose release may be too large. `files` render `installation`.
pub(super) fn warning(
    files: &Files,
    installation: &Installation,
    descriptions: Descriptions,
) -> Result<Option<String>, Error> {
    let mut release: String = files.values().map(|text| BASE64_STANDARD.encode(text)).collect();
    for object in installation.objects() {
        release += &serde_json::Value::from(yaml(object)?).to_string();
    }
    if in_base64(release.len()) < WARN_FROM {
        return Ok(None);
    }
    let size = in_base64(compress_to_vec(release.as_bytes(), COMPRESSION_LEVEL).len());
    if size < WARN_FROM {
        return Ok(None);
    }
    let fix = match descriptions {
        Descriptions::Kept => "pass --no-descriptions to leave the descriptions out of the CRDs",
        Descriptions::Removed => "make the CRDs smaller, or deploy the output of `manifests`",
    };
    Ok(Some(format!(
        "a release of this chart takes about {} KiB, and Helm cannot install one of more than {} \
         KiB; {fix}",
        size >> 10,
        SECRET_LIMIT >> 10
    )))
}

fn in_base64(bytes: usize) -> usize {
    bytes.div_ceil(3) * 4
}
