"""Writes the 740 patients of FLamby's Fed-Heart-Disease, as one CSV file for each hospital.

The source is the UCI heart-disease table (Janosi, Steinbrunn, Pfisterer and Detrano) with all four
hospitals, whose column `dataset` names the hospital and whose last column is the grade of disease.

    python examples/hospitals/prepare.py heart_disease_uci.csv hospitals
"""

import sys
from pathlib import Path

import pandas as pd

source, folder = map(Path, sys.argv[1:])
table = pd.read_csv(source)
table.loc[table.id == 304, "dataset"] = "Hungary"  # Cleveland has 303 patients, not 304.
table = table.drop(columns=["id", "slope", "ca", "thal"]).dropna()
table["disease"] = (table.pop(table.columns[-1]) > 0).map({False: "no", True: "yes"})
folder.mkdir(parents=True)
for hospital, patients in table.groupby("dataset"):
    path = folder / f"{hospital.lower().replace(' ', '-')}.csv"
    patients.drop(columns="dataset").to_csv(path, index=False)
    print(f"{path}: {len(patients)} patients")
