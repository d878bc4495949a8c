//! Kubernetes' quantities, such as `500m` and `2Gi`. One amount has many spellings, so compare the
//! numbers and never the texts.

/// The decimal suffixes. The suffix at index `n` stands for 1000^(n - 2) thousandths.
const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
/// The binary suffixes. The suffix at index `n` stands for 1024^(n + 1).
const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];

/// The quantity in thousandths: 500 for `500m`, and 2000 for `2`. `None` if the text is not a
/// quantity.
pub(crate) fn thousandths(quantity: &str) -> Option<f64> {
    // An exponent, as in `1e9`, ends in a digit, and so stays with the number.
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let suffix = &quantity[number.len()..];
    let scale = if let Some(power) = BINARY.iter().position(|known| *known == suffix) {
        1000.0 * 1024_f64.powi(power as i32 + 1)
    } else {
        1000_f64.powi(DECIMAL.iter().position(|known| *known == suffix)? as i32 - 2)
    };
    Some((number.parse::<f64>().ok()? * scale).round())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_suffix_is_read() {
        let quantities = ["2000000000n", "2000000u", "2000m", "2", "0.002k", "2e0"];
        assert_eq!(quantities.map(thousandths), [Some(2000.0); 6]);
        assert_eq!(["1Ki", "1x"].map(thousandths), [Some(1_024_000.0), None]);
    }
}
