//! What the benchmarks of backlogs print.

/// Prints the rates, and returns their median.
pub fn report_rates(name: &str, rates: &mut [f64]) -> f64 {
    rates.sort_by(f64::total_cmp);
    let [least, median, most] = [0, rates.len() / 2, rates.len() - 1].map(|place| rates[place] / 1000.0);
    println!("{name:<24} median {median:>4.0} thousand changes a second, from {least:.0} to {most:.0}");
    median
}
