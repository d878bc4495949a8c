//! Numbers as format 1 reads them.
//!
//! The first release read a number as its digits times a power of ten, which can be one step off.
//! Its digests are of that reading, so all digests are.

use serde_json::Value;

const LARGEST_POWER: i32 = 308;

/// What format 1 makes of the text that the server sends for `exact`.
pub(crate) fn as_in_format_1(exact: f64) -> f64 {
    let text = format!("{:e}", exact.abs());
    let Some((digits, exponent)) = text.split_once('e') else { return exact };
    let digits = digits.replace('.', "");
    let (Ok(mut whole), Ok(exponent)) = (digits.parse::<u64>(), exponent.parse::<i32>()) else {
        return exact;
    };
    let mut exponent = exponent + 1 - digits.len() as i32;
    // Below 1e21 the server writes the zeros out, and they count as digits while they fit.
    while let Some(longer) = whole.checked_mul(10).filter(|_| exponent > 0 && exact.abs() < 1e21) {
        (whole, exponent) = (longer, exponent - 1);
    }
    let power = |exponent: i32| format!("1e{exponent}").parse().unwrap_or(1.0);
    let read = match exponent {
        0.. => whole as f64 * power(exponent),
        _ if -exponent <= LARGEST_POWER => whole as f64 / power(-exponent),
        _ => whole as f64 / power(LARGEST_POWER) / power(-exponent - LARGEST_POWER),
    };
    if read.is_finite() { read.copysign(exact) } else { exact }
}

/// Whether `recorded` is how the first release stored `value`, a scalar or a list.
pub(crate) fn is_recorded_as(value: &Value, recorded: &Value) -> bool {
    fn read(value: &Value) -> Value {
        match value {
            Value::Number(number) if number.is_f64() => number.as_f64().map(as_in_format_1).into(),
            Value::Array(items) => items.iter().map(read).collect(),
            Value::Object(members) => {
                members.iter().map(|(key, member)| (key, read(member))).collect()
            }
            other => other.clone(),
        }
    }
    crate::json::patch::same(&read(value), recorded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_read_as_the_first_release_read_them() {
        let pairs = include_str!("../../tests/records/format-1-numbers.txt").lines();
        let mut inexact = 0;
        for (sent, read) in pairs.map(|line| line.split_once(' ').unwrap()) {
            let [sent, read] = [sent, read].map(|text| serde_json::from_str::<f64>(text).unwrap());
            assert_eq!(as_in_format_1(sent), read, "{sent:e}");
            inexact += usize::from(sent != read);
        }
        assert!(inexact >= 20);
    }
}
