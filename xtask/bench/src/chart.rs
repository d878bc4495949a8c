//! Draws the benchmark's chart, docs/performance.svg. It has two columns of panels. Each panel is
//! one row of a [`Comparison`], with a bar for this SDK and a bar for kube-rs.

use super::{
    comparison::{Comparison, Row, median},
    report::figure,
};

// All lengths are in pixels.
const PANEL_WIDTH: usize = 420;
const PANEL_HEIGHT: usize = 80;
const LONGEST_BAR: f64 = 240.0;
const LEFT_MARGIN: usize = 16;
/// The height that the title adds to that of the panels.
const TITLE_HEIGHT: usize = 50;
/// From the top of the chart to the baseline of the first panel's label.
const FIRST_LABEL_Y: usize = 62;
/// The room for a bar's name, to the left of the bar.
const NAME_WIDTH: usize = 80;
/// From the top of one bar to the top of the next.
const BAR_SPACING: usize = 21;

pub fn draw(title: &str, comparison: &Comparison) -> String {
    let width = 2 * PANEL_WIDTH;
    let height = comparison.rows.len().div_ceil(2) * PANEL_HEIGHT + TITLE_HEIGHT;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' \
         font-family='sans-serif' font-size='13' fill='#222'>\n\
         <rect width='{width}' height='{height}' fill='#fff'/>\n\
         <text x='16' y='26' font-size='15'>{title}, median of the rounds. Shorter is better.\
         </text>\n"
    );
    for (index, row) in comparison.rows.iter().enumerate() {
        let x = (index % 2) * PANEL_WIDTH + LEFT_MARGIN;
        let y = (index / 2) * PANEL_HEIGHT + FIRST_LABEL_Y;
        svg += &panel(row, x, y);
    }
    svg + "</svg>\n"
}

/// A label at `x` and `y`, and two bars below the label.
fn panel(row: &Row, x: usize, y: usize) -> String {
    let sdk = median(&row.sdk);
    let kube_rs = median(&row.kube_rs);
    // The larger value gets the longest bar. Both values are divided by it, so it must not be zero.
    let largest = sdk.max(kube_rs).max(f64::MIN_POSITIVE);
    let bars = [("This SDK", "#1f6fd0", sdk), ("kube-rs", "#a5abb3", kube_rs)];

    let mut svg = format!("<text x='{x}' y='{y}' font-weight='bold'>{}</text>\n", row.label);
    for (index, (name, colour, value)) in bars.into_iter().enumerate() {
        let left = x + NAME_WIDTH;
        let top = y + 12 + index * BAR_SPACING;
        let baseline = top + 12;
        let length = (value / largest * LONGEST_BAR).max(1.0);
        let after_bar = left as f64 + length + 6.0;
        svg += &format!(
            "<text x='{x}' y='{baseline}'>{name}</text>\
             <rect x='{left}' y='{top}' width='{length:.1}' height='15' fill='{colour}'/>\
             <text x='{after_bar:.1}' y='{baseline}'>{}</text>\n",
            figure(value)
        );
    }
    svg
}
