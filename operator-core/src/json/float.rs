//! Reproduces how the first release of this SDK read floating-point numbers.
//!
//! The first release read a number as its digits times a power of ten. That rounds more than once,
//! so the result can be off by one in its last bit. The release then stored those inexact numbers,
//! and digests (hashes) of them, in the record: the annotation in which an operator remembers what
//! it has handled. That is *format 1* in docs/record.md.
//!
//! Numbers are read exactly now. If digests used the exact number, an upgrade would see a change in
//! objects that nobody has edited. So a number gets the old rounding before it is digested.

use serde_json::Value;

use crate::json::patch;

/// 1e308 is the largest power of ten that fits an `f64`.
const LARGEST_EXPONENT: i32 = 308;

/// From this number on, the API server writes an exponent, as in `1e+21`. It writes a smaller whole
/// number with all its zeros.
const SMALLEST_SENT_WITH_EXPONENT: f64 = 1e21;

/// The number that the first release read from the text that the API server sends for `exact`.
pub(crate) fn as_in_format_1(exact: f64) -> f64 {
    let Some(decimal) = Decimal::sent_for(exact.abs()) else { return exact };
    let read = decimal.multiplied_out();
    if read.is_finite() { read.copysign(exact) } else { exact }
}

/// The number `digits` times ten to the power of `exponent`.
struct Decimal {
    digits: u64,
    exponent: i32,
}

impl Decimal {
    /// The digits that the API server sends for `number`, which must not be negative: 1.25 is 125
    /// with the exponent -2. `None` if `number` is not finite.
    fn sent_for(number: f64) -> Option<Self> {
        let scientific = format!("{number:e}");
        let (mantissa, exponent) = scientific.split_once('e')?;
        let digits = mantissa.replace('.', "");
        let digits_after_point = digits.len() as i32 - 1;
        let mut decimal = Self {
            digits: digits.parse().ok()?,
            exponent: exponent.parse::<i32>().ok()? - digits_after_point,
        };
        if number < SMALLEST_SENT_WITH_EXPONENT {
            // The first release read the trailing zeros as digits too, as long as the digits fitted
            // a `u64`.
            while decimal.exponent > 0
                && let Some(with_zero) = decimal.digits.checked_mul(10)
            {
                decimal.digits = with_zero;
                decimal.exponent -= 1;
            }
        }
        Some(decimal)
    }

    /// The number as a float, computed as the first release computed it. Each operation rounds, so
    /// reordering or simplifying the operations would change the result.
    fn multiplied_out(&self) -> f64 {
        let digits = self.digits as f64;
        if self.exponent >= 0 {
            digits * power_of_ten(self.exponent)
        } else if -self.exponent <= LARGEST_EXPONENT {
            digits / power_of_ten(-self.exponent)
        } else {
            let remaining = -self.exponent - LARGEST_EXPONENT;
            digits / power_of_ten(LARGEST_EXPONENT) / power_of_ten(remaining)
        }
    }
}

/// Ten to the power of `exponent`. Parsing gives the nearest float on every platform, which `powi`
/// does not. The text always parses.
fn power_of_ten(exponent: i32) -> f64 {
    format!("1e{exponent}").parse().unwrap_or(1.0)
}

/// Whether the first release would have stored `value` as `recorded`.
pub(crate) fn is_recorded_as(value: &Value, recorded: &Value) -> bool {
    patch::same(&with_format_1_numbers(value), recorded)
}

fn with_format_1_numbers(value: &Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() => number.as_f64().map(as_in_format_1).into(),
        Value::Array(items) => items.iter().map(with_format_1_numbers).collect(),
        Value::Object(members) => {
            members.iter().map(|(key, member)| (key, with_format_1_numbers(member))).collect()
        }
        other => other.clone(),
    }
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
