// Definition 1, drawn exactly in K dimensions: the other d - K matter only through lengths.
window.IsotropySampler = (() => {
  "use strict";

  // Seeded, so that curves move smoothly under a slider instead of flickering.
  function randomSource(seed) {
    let state = Math.imul(seed + 1, 0x2c1b3c6d);
    let spare = null;

    function uniform() {
      state = (state + 0x9e3779b9) | 0;
      let bits = Math.imul(state ^ (state >>> 16), 0x85ebca6b);
      bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35);
      return (((bits ^ (bits >>> 16)) >>> 0) + 0.5) / 2 ** 32;
    }

    function normal() {
      if (spare !== null) {
        const value = spare;
        spare = null;
        return value;
      }
      const radius = Math.sqrt(-2 * Math.log(uniform()));
      const angle = 2 * Math.PI * uniform();
      spare = radius * Math.sin(angle);
      return radius * Math.cos(angle);
    }

    // Marsaglia and Tsang's method for a gamma variable, which needs a shape of at least 1.
    function chiSquared(degrees) {
      if (degrees < 2) return degrees * normal() ** 2;
      const shifted = degrees / 2 - 1 / 3;
      for (;;) {
        const x = normal();
        const cube = (1 + x / Math.sqrt(9 * shifted)) ** 3;
        if (cube > 0 && Math.log(uniform()) < (x * x) / 2 + shifted * (1 - cube + Math.log(cube))) {
          return 2 * shifted * cube;
        }
      }
    }

    return { normal, chiSquared };
  }

  function dot(a, b) {
    let sum = 0;
    for (let i = 0; i < a.length; i++) sum += a[i] * b[i];
    return sum;
  }

  function addMultiple(target, factor, vector) {
    for (let i = 0; i < target.length; i++) target[i] += factor * vector[i];
  }

  // Both families have two singular values, one on a few random directions and one on the rest.
  // So up to a rotation, the centres are the columns of low·I + (high - low)·QQᵀ.
  function centreSampler({ counts, family, rank, energy }, random) {
    const classes = counts.length;
    const high = Math.sqrt(energy / rank);
    const low = family === "flat" ? 0 : Math.sqrt((energy - energy / rank) / (classes - 1));
    const frame = Array.from({ length: family === "flat" ? rank : 1 }, () => new Float64Array(classes));
    return {
      redraw() {
        frame.forEach((column, done) => {
          for (let i = 0; i < classes; i++) column[i] = random.normal();
          for (let j = 0; j < done; j++) addMultiple(column, -dot(frame[j], column), frame[j]);
          addMultiple(column, 1 / Math.sqrt(dot(column, column)) - 1, column);
        });
      },
      centre(k, target = new Float64Array(classes)) {
        target.fill(0)[k] = low;
        for (const column of frame) addMultiple(target, (high - low) * column[k], column);
        return target;
      },
      overlaps(x, target = new Float64Array(classes)) {
        addMultiple(target.fill(0), low, x);
        for (const column of frame) addMultiple(target, (high - low) * dot(column, x), column);
        return target;
      },
      squaredLength(k) {
        return frame.reduce((sum, column) => sum + (high ** 2 - low ** 2) * column[k] ** 2, low ** 2);
      },
    };
  }

  // Counts the classifier's answers to queries from one class. Each call of run() adds tasks.
  function simulation(settings, queryClass, seed) {
    const { counts, dim, rule } = settings;
    const classes = counts.length;
    const random = randomSource(seed);
    const centres = centreSampler(settings, random);
    const query = new Float64Array(classes);
    const overlaps = new Float64Array(classes);

    function score(k, querySquared) {
      const meanNoise = random.normal() / Math.sqrt(counts[k]);
      if (rule === "nearest") {
        const apart = Math.sqrt(Math.max(querySquared - 2 * overlaps[k] + centres.squaredLength(k), 0));
        return -((apart + meanNoise) ** 2) - random.chiSquared(dim - 1) / counts[k];
      }
      return (overlaps[k] + Math.sqrt(querySquared) * meanNoise) * (rule === "sums" ? counts[k] : 1);
    }

    function answer() {
      centres.redraw();
      centres.centre(queryClass, query);
      for (let i = 0; i < classes; i++) query[i] += random.normal();
      centres.overlaps(query, overlaps);
      const querySquared = dot(query, query) + random.chiSquared(dim - classes);
      const scores = counts.map((_, k) => score(k, querySquared));
      return scores.indexOf(Math.max(...scores));
    }

    return {
      tasks: 0,
      answers: new Array(classes).fill(0),
      run(tasks) {
        for (let i = 0; i < tasks; i++) this.answers[answer()]++;
        this.tasks += tasks;
      },
      get accuracy() {
        return this.answers[queryClass] / this.tasks;
      },
      // Wilson's 95% interval.
      get interval() {
        const pull = 1.96 ** 2 / this.tasks;
        const share = this.accuracy;
        const reach = Math.sqrt(pull * share * (1 - share) + pull ** 2 / 4);
        return [-reach, reach].map((side) => (share + pull / 2 + side) / (1 + pull));
      },
    };
  }

  return { randomSource, centreSampler, simulation };
})();
