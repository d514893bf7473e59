<?xml version="1.0" encoding="utf-8"?>
<cereal>
	<model>
		<cereal_class_version>0</cereal_class_version>
		<outputLayer>
			<cereal_class_version>0</cereal_class_version>
			<reduction>true</reduction>
		</outputLayer>
		<initializeRule>
			<cereal_class_version>0</cereal_class_version>
			<lowerBound>-1</lowerBound>
			<upperBound>1</upperBound>
		</initializeRule>
		<value0>
			<vecSize>2</vecSize>
			<value0>
				<cereal_class_version>0</cereal_class_version>
				<smartPointer>
					<polymorphic_id>2147483649</polymorphic_id>
					<polymorphic_name>mlpack::Linear&lt;arma::mat&gt;</polymorphic_name>
					<ptr_wrapper>
						<valid>1</valid>
						<data>
							<cereal_class_version>0</cereal_class_version>
							<value0>
								<cereal_class_version>0</cereal_class_version>
								<inputDimensions size="dynamic">
									<value0>2</value0>
								</inputDimensions>
								<outputDimensions size="dynamic">
									<value0>3</value0>
								</outputDimensions>
								<validOutputDimensions>true</validOutputDimensions>
								<training>false</training>
							</value0>
							<inSize>2</inSize>
							<outSize>3</outSize>
							<regularizer>
								<cereal_class_version>0</cereal_class_version>
							</regularizer>
						</data>
					</ptr_wrapper>
				</smartPointer>
			</value0>
			<value1>
				<smartPointer>
					<polymorphic_id>2147483650</polymorphic_id>
					<polymorphic_name>mlpack::LayerNorm&lt;arma::mat&gt;</polymorphic_name>
					<ptr_wrapper>
						<valid>1</valid>
						<data>
							<cereal_class_version>0</cereal_class_version>
							<value0>
								<inputDimensions size="dynamic">
									<value0>3</value0>
								</inputDimensions>
								<outputDimensions size="dynamic">
									<value0>3</value0>
								</outputDimensions>
								<validOutputDimensions>false</validOutputDimensions>
								<training>false</training>
							</value0>
							<size>3</size>
							<eps>1e-08</eps>
						</data>
					</ptr_wrapper>
				</smartPointer>
			</value1>
		</value0>
		<childrenList size="dynamic">
			<value0>
				<key>1</key>
				<value size="dynamic"/>
			</value0>
			<value1>
				<key>0</key>
				<value size="dynamic">
					<value0>1</value0>
				</value>
			</value1>
		</childrenList>
		<parentsList size="dynamic">
			<value0>
				<key>1</key>
				<value size="dynamic">
					<value0>0</value0>
				</value>
			</value0>
			<value1>
				<key>0</key>
				<value size="dynamic"/>
			</value1>
		</parentsList>
		<layerAxes size="dynamic"/>
		<layerConnections size="dynamic"/>
		<parameters>
			<n_rows>15</n_rows>
			<n_cols>1</n_cols>
			<vec_state>0</vec_state>
			<elem>-0.35419988362995158</elem>
			<elem>0.057104311691267062</elem>
			<elem>0.85189817165995008</elem>
			<elem>0.15702330605680248</elem>
			<elem>0.031854128437251772</elem>
			<elem>-0.25070920631764471</elem>
			<elem>-0.4558639237651434</elem>
			<elem>-0.11302495769716747</elem>
			<elem>0.26382641324461376</elem>
			<elem>1</elem>
			<elem>1</elem>
			<elem>1</elem>
			<elem>0</elem>
			<elem>0</elem>
			<elem>0</elem>
		</parameters>
		<inputDimensions size="dynamic">
			<value0>2</value0>
		</inputDimensions>
	</model>
</cereal>

