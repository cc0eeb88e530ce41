# The rows of the table of claims, in the paper's order. A row gets its words and its verdict from
# the card with the same reference. One that has nothing to test gives them here.
Definition 1: [How a task is drawn from a spectrum., a definition]
Assumption 2:
Assumption 3: [The training centres stand out from the noise., an assumption]
Assumption 4: [There are many classes. No experiment here or in the paper is known to have enough., an assumption]
Theorem 5:
Section 3.2:
Theorem 6:
Section 3.3:
Lemma 7:
Proposition 8:
Assumption 9:
Assumption 10: [A condition that holds whenever the support vectors are linearly independent., an assumption]
Theorem 11:
Lemma 12:
Lemma 13:
Lemma 14:
Definition 15: [What a uniformly random rotation is., a definition]
Lemma 16:
Lemma 17:
Lemma 18:
Lemma 19:
Lemma 20:
Theorem 21:
Remark 22: [A step in the proof of Theorem 21 that follows from symmetry., a step]
Appendix G.2:
Remark 23: [A sum is large only if one of its terms is., a union bound]
Appendix H.1, near-optimality:
Appendix H.1, stable rank:
Appendix I.1:
Table 1: [Five patterns of label counts., a setting]
Figure 1:
Figure 2:
Figure 3:
Appendix J.1.2:
Table 2:
Table 3:
