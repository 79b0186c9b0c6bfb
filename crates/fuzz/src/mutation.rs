//! Changes to an input. Most changes to the bytes of JSON only break its syntax, so its values are changed instead.

use rand::{Rng, SeedableRng, rngs::SmallRng, seq::IteratorRandom};
use serde_json::{Value, json};

pub fn mutate(input: &[u8], seed: u64, change_bytes: &mut dyn FnMut(&mut Vec<u8>)) -> Vec<u8> {
    let rng = &mut SmallRng::seed_from_u64(seed);
    match serde_json::from_slice(input) {
        Ok(mut value @ Value::Object(_)) if rng.random_ratio(7, 8) => {
            let at = rng.random_range(0..count(&value));
            change(nth(&mut value, at), rng, change_bytes);
            value.to_string().into_bytes()
        }
        _ => {
            let mut bytes = input.to_vec();
            change_bytes(&mut bytes);
            bytes
        }
    }
}

fn count(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(count).sum::<usize>(),
        Value::Object(fields) => 1 + fields.values().map(count).sum::<usize>(),
        _ => 1,
    }
}

/// In depth-first order, from 0.
fn nth(value: &mut Value, mut at: usize) -> &mut Value {
    if at == 0 {
        return value;
    }
    let children: Vec<_> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        other => other.as_object_mut().unwrap().values_mut().collect(),
    };
    for child in children {
        match count(child) {
            size if at > size => at -= size,
            _ => return nth(child, at - 1),
        }
    }
    unreachable!("the index is below the count")
}

fn change(value: &mut Value, rng: &mut SmallRng, change_bytes: &mut dyn FnMut(&mut Vec<u8>)) {
    let mut changed = |text: &str| {
        let mut bytes = text.as_bytes().to_vec();
        change_bytes(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let numbers = json!([
        0,
        1,
        -1,
        4096,
        i32::MAX,
        i32::MIN,
        u32::MAX,
        i64::MAX,
        i64::MIN,
        u64::MAX,
        0.5
    ]);
    let others = json!([
        null,
        true,
        false,
        0,
        "",
        [],
        {},
        [null],
        "9223372036854775807",
        "é".repeat(200)
    ]);
    let one_of = |values: Value, rng: &mut SmallRng| {
        let values = values.as_array().unwrap().iter();
        values.choose(rng).unwrap().clone()
    };
    if rng.random_ratio(1, 8) {
        *value = one_of(others, rng);
        return;
    }
    match value {
        Value::String(text) => *text = changed(text),
        Value::Number(_) => *value = one_of(numbers, rng),
        Value::Bool(flag) => *flag = !*flag,
        Value::Array(items) if !items.is_empty() => {
            let at = rng.random_range(0..items.len());
            match rng.random() {
                true => items.push(items[at].clone()),
                false => drop(items.remove(at)),
            }
        }
        Value::Object(fields) if !fields.is_empty() => {
            let key = fields.keys().choose(rng).unwrap().clone();
            let field = fields.remove(&key).unwrap();
            if rng.random() {
                fields.insert(changed(&key), field);
            }
        }
        _ => *value = one_of(others, rng),
    }
}
