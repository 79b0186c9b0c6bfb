//! One line for a series of timings.

/// Returns the median.
pub fn report(what: &str, mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    let (fastest, median, slowest) = (
        seconds[0],
        seconds[seconds.len() / 2],
        seconds[seconds.len() - 1],
    );
    println!(
        "{what}: median {median:.4} s, {fastest:.4} to {slowest:.4} s in {} rounds",
        seconds.len()
    );
    median
}
