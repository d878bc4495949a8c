//! Tells whether Helm can store a release of the chart.
//!
//! Helm stores each release in one Secret, which holds at most 1 MiB. The release has the chart's
//! files in base64 and the rendered objects as text, so each CRD is in it twice. Helm compresses
//! the release with gzip, and encodes the result in base64 again. How well a CRD compresses cannot
//! be guessed, so this module takes the same steps and measures the result.

use base64::{Engine, prelude::BASE64_STANDARD};
use miniz_oxide::deflate::compress_to_vec;

use super::Descriptions;
use crate::{
    Error,
    commands::manifests::{Files, Installation, yaml},
};

const SECRET_LIMIT: usize = 1 << 20;
/// The size from which the user is warned. It is 5% below the limit, because the measure is only an
/// estimate: Helm uses another compressor, and a real release also has the user's values.
const WARN_FROM: usize = SECRET_LIMIT / 100 * 95;
/// The usual level of gzip. Helm's own level is much slower, and gains little.
const COMPRESSION_LEVEL: u8 = 6;

/// Returns a warning if a release of the chart may be too large. `files` are the chart's files, and
/// `installation` has the objects that Helm renders from those files.
pub(super) fn warning(
    files: &Files,
    installation: &Installation,
    descriptions: Descriptions,
) -> Result<Option<String>, Error> {
    let mut release: String = files.values().map(|text| BASE64_STANDARD.encode(text)).collect();
    for object in installation.objects() {
        release += &serde_json::Value::from(yaml(object)?).to_string();
    }
    // A release that fits even uncompressed need not be compressed to find out.
    if base64_length(release.len()) < WARN_FROM {
        return Ok(None);
    }
    let size = base64_length(compress_to_vec(release.as_bytes(), COMPRESSION_LEVEL).len());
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

/// The length of the base64 text for this many bytes.
fn base64_length(bytes: usize) -> usize {
    bytes.div_ceil(3) * 4
}
