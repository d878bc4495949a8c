//! Collects the figures of this SDK and of kube-rs round by round, and compares them.
//!
//! The benchmark repeats each measurement in several *rounds*. In each round both *sides*, this SDK
//! and kube-rs, do the same job. The tables show the median of the rounds.

use super::{
    contender::Side,
    report::{Table, figure},
};

#[derive(Default)]
pub struct Comparison {
    /// In the order in which their labels were first added.
    pub rows: Vec<Row>,
}

/// One thing that is measured, with each side's value in each round.
pub struct Row {
    pub label: String,
    pub sdk: Vec<f64>,
    pub kube_rs: Vec<f64>,
}

impl Comparison {
    /// Adds one round's value, and prints it to show progress.
    pub fn add(&mut self, label: &str, side: Side, value: f64) {
        eprintln!("{side:?}, {label}: {}", figure(value));
        let row = self.row(label);
        match side {
            Side::Sdk => row.sdk.push(value),
            Side::KubeRs => row.kube_rs.push(value),
        }
    }

    /// The row with that label, which is added if there is none.
    fn row(&mut self, label: &str) -> &mut Row {
        match self.rows.iter().position(|row| row.label == label) {
            Some(index) => &mut self.rows[index],
            None => {
                let row = Row { label: label.to_owned(), sdk: Vec::new(), kube_rs: Vec::new() };
                self.rows.push_mut(row)
            }
        }
    }

    pub fn table(&self) -> String {
        let mut table = Table::new(&["", "This SDK", "kube-rs by hand"]);
        for Row { label, sdk, kube_rs } in &self.rows {
            table.add_row(&[label.clone(), figure(median(sdk)), figure(median(kube_rs))]);
        }
        table.markdown()
    }

    pub fn table_with_ratios(&self) -> String {
        let mut table =
            Table::new(&["", "This SDK", "kube-rs by hand", "Ratio (lowest to highest round)"]);
        for Row { label, sdk, kube_rs } in &self.rows {
            table.add_row(&[
                label.clone(),
                figure(median(sdk)),
                figure(median(kube_rs)),
                ratio(sdk, kube_rs),
            ]);
        }
        table.markdown()
    }
}

/// For an even number of values, it is the higher of the two in the middle.
pub fn median(values: &[f64]) -> f64 {
    let mut values = values.to_vec();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}

/// Divides round by round, and shows the median of those ratios with their range.
pub fn ratio(ours: &[f64], theirs: &[f64]) -> String {
    let mut ratios: Vec<_> = ours.iter().zip(theirs).map(|(ours, theirs)| ours / theirs).collect();
    ratios.sort_by(f64::total_cmp);
    let middle = figure(median(&ratios));
    match ratios[..] {
        [lowest, .., highest] => {
            format!("**{middle}** ({} to {})", figure(lowest), figure(highest))
        }
        _ => format!("**{middle}**"),
    }
}
