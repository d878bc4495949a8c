//! The figures of this SDK and of one peer, round by round.

use super::{figure, table};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Sdk,
    KubeRs,
}

pub const SIDES: [Side; 2] = [Side::Sdk, Side::KubeRs];

/// For each label, each side's value in each round.
#[derive(Default)]
pub struct Comparison(pub Vec<(String, [Vec<f64>; 2])>);

pub fn median(values: &[f64]) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// The median of the rounds' own ratios, and their range.
pub fn ratio(ours: &[f64], theirs: &[f64]) -> String {
    let mut each: Vec<_> = ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
    each.sort_by(f64::total_cmp);
    match &each[..] {
        [lowest, .., highest] => {
            format!("**{}** ({} to {})", figure(median(&each)), figure(*lowest), figure(*highest))
        }
        _ => format!("**{}**", figure(median(&each))),
    }
}

impl Comparison {
    pub fn add(&mut self, label: &str, side: Side, value: f64) {
        eprintln!("{side:?}, {label}: {}", figure(value));
        let known = self.0.iter().position(|(known, _)| known == label).unwrap_or_else(|| {
            self.0.push((label.into(), Default::default()));
            self.0.len() - 1
        });
        self.0[known].1[side as usize].push(value);
    }

    pub fn table(&self, with_ratios: bool) -> String {
        let header = ["", "This SDK", "kube-rs by hand", "Ratio (lowest to highest round)"]
            .map(String::from);
        let row = |(label, [ours, theirs]): &(String, [Vec<f64>; 2])| {
            [label.clone(), figure(median(ours)), figure(median(theirs)), ratio(ours, theirs)]
        };
        let rows = [header].into_iter().chain(self.0.iter().map(row));
        table(&rows.map(|row| row[..if with_ratios { 4 } else { 3 }].to_vec()).collect::<Vec<_>>())
    }
}
